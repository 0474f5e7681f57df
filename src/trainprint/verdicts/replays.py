"""Reads the steps that `explain` has traced, for an operator that computes wrongly on a run's own machine."""

from trainprint.comparison.operators import Alignment, describe_place, is_same_computation
from trainprint.core.errors import DamagedFileError
from trainprint.core.places import Divergence
from trainprint.store.operators import read_traced_step
from trainprint.store.records import Run
from trainprint.store.store import Store


def miscomputed_operator(store: Store, reference: Run, run: Run, place: Divergence) -> str | None:
    """Return a sentence on the operator, or None without such evidence."""
    try:
        if (actual := read_traced_step(store, run.run, place.step)) is None:
            return None
        expected = read_traced_step(store, reference.run, place.step) or {}
        alignment = Alignment(actual.get(place.rank, []), expected.get(place.rank, []))
        suspect = alignment.first_suspect()
        if suspect is None or alignment.why_not_at_fault(suspect) or not is_same_computation(suspect):
            return None
        # If another machine gives the same wrong bits, that speaks against a fault of this one.
        if suspect.actual["host"] != run.rank(place.rank).host:
            return None
        return (
            f"In a replay, {describe_place(suspect.actual)} is given the same tensors and arguments as on the good "
            "side, and its output differs."
        )
    except (DamagedFileError, LookupError, TypeError, ValueError):
        # A traced step may come from an archive. One that cannot be read is no evidence.
        return None
