"""The verdicts on a node or a run, as a person wants to read them."""

from collections.abc import Sequence

from trainprint.core.errors import StoreError
from trainprint.core.verdict import Verdict, severity
from trainprint.store.check_index import checks_of
from trainprint.store.records import Check, Run
from trainprint.store.store import Store


def without_repeats(checks: Sequence[Check]) -> list[Check]:
    """Every fleet check repeats a standing fault, and judges a recent run again. Keep what says something new."""
    said: dict[object, tuple[Verdict, bool]] = {}
    news = []
    for check in checks:
        subject = (check.run, check.node) if check.run else object()
        verdict, had_rerun = said.get(subject, (None, False))
        if verdict is not check.verdict or (check.recurrence and not had_rerun):
            said[subject] = check.verdict, bool(check.recurrence)
            news.append(check)
    return news


def verdicts_on_run(store: Store, run: Run, problems: list[StoreError]) -> list[Check]:
    """Return the run's verdicts, oldest first. Of a fleet's rows on one run, the worst comes last."""
    checks = sorted(checks_of(store, run, problems, in_fleets=True), key=severity, reverse=True)
    return without_repeats(sorted(checks, key=lambda check: check.check))
