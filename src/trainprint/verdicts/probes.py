"""The words of a verdict on a run of the probe."""

from collections import defaultdict

from trainprint.core.probe_result import ProbeResult
from trainprint.core.text import counted
from trainprint.ingest.probes import describe_error
from trainprint.store.records import Run
from trainprint.store.store import Store


def all_exact(result: ProbeResult) -> str:
    return f"Every bit of every result is right, in {counted(len(result.exact), 'case')} whose answers are known."


def unexplained(result: ProbeResult | None) -> str:
    if result is None or not result.errors:
        return "None of the probe's cases could be run."
    first, others = result.errors[0], {error.case for error in result.errors} - {result.errors[0].case}
    more = f" {counted(len(others), 'more case')} had such errors." if others else ""
    return f"It is not known whether the device is faulty: {describe_error(first)} {first.doubt}{more}"


def probe_notes(store: Store, run: Run) -> list[str]:
    """List the cases that say nothing, and where to find the script of a wrong answer."""
    if run.probe is None:
        return []
    by_reason = defaultdict(list)
    for case, why in run.probe.skipped.items():
        by_reason[why].append(case)
    notes = [f"Skipped, since {why}: {_named(cases, why)}." for why, cases in by_reason.items()]
    if error := next((each for each in (*run.probe.faults, *run.probe.errors) if each.senders is None), None):
        scripts = (path for path in store.log_paths(run.run) if path.endswith(f"/probe-{error.rank}.py"))
        notes += [f"This script repeats it, and needs only torch: {path}" for path in scripts]
    return notes


def _named(cases: list[str], why: str) -> str:
    """The cases of a number format that the reason itself names are only counted."""
    is_one_format = all(case.split()[1] in why.split() for case in cases)
    return counted(len(cases), "case") if is_one_format else ", ".join(cases)
