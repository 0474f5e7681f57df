"""Finds what a script's bits depend on although no seed decides it: generators, listings and unwritten memory.

A line is named only if a run shows that it matters, so a listing that is sorted later, or a generator that is seeded
later or never used, is not.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from trainprint.comparison.runs import compare_stored
from trainprint.core.errors import EvidenceError
from trainprint.core.findings import Finding
from trainprint.core.progress import announce
from trainprint.core.settings import Settings
from trainprint.diagnosis.nonfinite import unwritten_memory
from trainprint.diagnosis.replay import Replayer
from trainprint.launch.execution import Execution
from trainprint.launch.replays import train_and_store
from trainprint.store.records import Run
from trainprint.store.store import Store

CauseKind = Literal["unseeded_generator", "default_seed", "unsorted_listing", "uninitialised_memory"]

_SEEDS = ("seed", "hash_seed")
_MAX_RUNS = 24
_GENERATOR = "is seeded by the system, so the global seeds do not reach it. Give it a seed."
_CAUSES: dict[str, tuple[CauseKind, str]] = {
    "python": ("unseeded_generator", f"A generator of Python's random module {_GENERATOR}"),
    "numpy": ("unseeded_generator", f"A NumPy generator {_GENERATOR}"),
    "torch": ("unseeded_generator", "seed() takes a new seed from the system in each run. Call manual_seed() instead."),
    "torch_default": (
        "default_seed",
        "A torch.Generator is never given a seed, so it draws the same numbers whatever your seed is, and on every "
        "rank. Call its manual_seed().",
    ),
    "listing": (
        "unsorted_listing",
        "The training depends on the order of a directory listing, which another file system gives otherwise. Sort it.",
    ),
    "array": ("uninitialised_memory", "A NumPy array is read before all of it is written. Use numpy.zeros."),
}


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    source: str | None
    """The user's line."""
    reason: str


@dataclass
class HiddenInputs:
    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be tested."""
    findings: list[Finding] = field(default_factory=list)

    def has(self, kind: CauseKind) -> bool:
        return any(cause.kind == kind for cause in self.causes)


class HiddenInputSearch:
    """It runs the script with every site under control, and then varies the sites to see which move the bits."""

    def __init__(self, settings: Settings, store: Store, scratch: Store) -> None:
        self._settings, self._store, self._scratch = settings, store, scratch
        # Deterministic mode also fills new memory with NaN.
        self._remedies: Sequence[str] = (*_SEEDS, "deterministic_algorithms")
        self._found = HiddenInputs()
        self._runs = 0

    def search(self, *, is_finite: bool) -> HiddenInputs:
        """`is_finite` says that the script has no NaN when it runs as it is."""
        reference, sites = self._run([])
        if not reference.complete and not reference.nonfinite:
            self._found.notes.append(f"Uninitialised tensors were not looked for, since that fails: {reference.error}")
            self._remedies = _SEEDS
            reference, sites = self._run([])
        elif reference.nonfinite:
            self._find_unwritten_memory(reference)
            if is_finite and not self._found.causes:
                self._found.notes.append(
                    "With seeds, and with new memory filled with NaN, the training turns to NaN, so it may read memory "
                    f"that was never written. {reference.where_nonfinite}"
                )
        if not reference.complete:
            self._note_untested(f"the training fails when they are controlled: {reference.error}")
        elif sites and self._moves_bits(reference, sites):
            if self._moves_bits(reference, []):
                self._note_untested("the training does not repeat even when they are controlled.")
            else:
                self._narrow_down(reference, sites)
        return self._found

    def _find_unwritten_memory(self, run: Run) -> None:
        self._found.findings = [each for each in run.reported_findings if each.code == "uninitialised"]
        try:
            found = unwritten_memory(Replayer(self._scratch, self._scratch), run)
        except EvidenceError as error:
            self._found.notes.append(f"The origin of a NaN was not found: {error}")
            found = None
        if found:
            self._found.causes.append(Cause("uninitialised_memory", *found))
        elif self._found.findings:
            self._found.causes.append(Cause("uninitialised_memory", None, self._found.findings[0].reason))

    def _narrow_down(self, reference: Run, sites: list[str]) -> None:
        """Halve a list of sites that is known to move the bits."""
        if len(sites) == 1:
            kind, _, source = sites[0].partition(" ")
            self._found.causes.append(Cause(_CAUSES[kind][0], source, _CAUSES[kind][1]))
        elif self._runs >= _MAX_RUNS:
            lines = ", ".join(dict.fromkeys(site.partition(" ")[2] for site in sites))
            self._found.notes.append(f"A generator, a listing or an array at one of these lines matters too: {lines}.")
        else:
            for half in (sites[: len(sites) // 2], sites[len(sites) // 2 :]):
                if self._moves_bits(reference, half):
                    self._narrow_down(reference, half)

    def _moves_bits(self, reference: Run, varied: list[str]) -> bool:
        return not compare_stored(self._scratch, reference, self._run(varied)[0]).equal

    def _run(self, varied: list[str]) -> tuple[Run, list[str]]:
        self._runs += 1
        announce(label := f"experiment {self._runs} on generators, listings and memory")
        with Execution(
            self._settings, remedies=self._remedies, experiment={"varied_sites": varied}, show_output=False
        ) as execution:
            return train_and_store(execution, label, data_from=self._store, into=self._scratch), execution.sites

    def _note_untested(self, why: str) -> None:
        self._found.notes.append(f"Unseeded generators and unsorted listings could not be tested: {why}")
