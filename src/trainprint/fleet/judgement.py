"""Judges a fleet: one row for each node, device and workload, and one for each node that did not report."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from trainprint.core.errors import StoreError
from trainprint.core.progress import announce
from trainprint.core.verdict import Next, Verdict, severity
from trainprint.core.workload_spec import key_of
from trainprint.fleet.reports import Reports, Slot, read_reports, slot_of
from trainprint.store.check_index import index_judgement
from trainprint.store.fleets import Clear, add_clear, add_fleet
from trainprint.store.listing import readable
from trainprint.store.records import Check, Run, new_id
from trainprint.store.run_lists import Judged, write_judged
from trainprint.store.store import Store
from trainprint.verdicts.group import Attempt
from trainprint.verdicts.judge import JudgedCase, judge_group
from trainprint.verdicts.notes import STAYS_OPEN
from trainprint.verdicts.policy import Policy
from trainprint.verdicts.reasons import describe_failure
from trainprint.verdicts.rules import Rule
from trainprint.verdicts.saved_states import save_judgement
from trainprint.verdicts.state import NodeState, node_states
from trainprint.verdicts.vote import Relation

_MAX_PLATFORMS_MERGED = 32


@dataclass(frozen=True)
class Absence:
    node: str
    name: str
    reason: str


@dataclass(frozen=True)
class Round:
    """What `fleet run` ordered. Older runs still vote, but a node needs a run from this round to pass."""

    runs: Collection[str]
    absences: Sequence[Absence] = ()
    rerunnable: Collection[str] = ()
    """The runs that can still be run again."""


@dataclass(frozen=True)
class Judgement:
    checks: list[Check]
    """Worst first, and never empty."""
    to_rerun: list[str]
    """The runs that should be run again before the checks count."""
    overruled: list[Clear]
    judged: Judged
    states: Mapping[str, NodeState]
    """The nodes' states before this judgement."""


def judge_fleet(
    store: Store, policy: Policy, max_age: timedelta, *, nodes: Sequence[str] = (), ordered: Round | None = None
) -> Judgement:
    """Judge every recent run. `nodes` are those that must have reported. The caller stores the checks."""
    problems: list[StoreError] = []
    states = all_states = node_states(store, problems)
    reports = read_reports(store, max_age, states, set(ordered.runs if ordered else ()), problems)
    slots, required = reports.slots, set(nodes)
    if ordered:
        workloads = {slot.workload for slot, runs in slots.items() if runs[-1].run in ordered.runs}
        slots = {slot: runs for slot, runs in slots.items() if slot.workload in workloads}
        states = {node: state for node, state in states.items() if node in required}
    groups = _groups(slots, reports, ordered.rerunnable if ordered else ())
    judged = {
        each.case.attempt.run.run: each
        for group in groups
        for each in judge_group(store, group, policy, lambda node: all_states.get(node, NodeState()).open_faults)
    }
    overruled = _overrule(all_states, judged.values())

    blank = Check(new_id(), datetime.now(UTC), Verdict.INCONCLUSIVE, Next.RETRY, 3, reason="", name="", node="")
    rows: dict[Slot, Check] = {}
    for slot, runs in slots.items():
        for row in _rows_of_slot(runs, judged, reports, blank):
            if not ordered or runs[-1].run in ordered.runs or (row.verdict is Verdict.CORRUPT and row.node in required):
                own = slot._replace(node=row.node)
                rows[own] = min(row, rows.get(own, row), key=severity)
    rows |= _open_faults(store, states, rows, blank)
    absences = ordered.absences if ordered else _absences(reports, states, required, {slot.node for slot in rows})
    checks = [
        *rows.values(),
        *(replace(blank, node=each.node, name=each.name, reason=each.reason) for each in absences),
    ]
    checks += [replace(blank, reason=f"{problem}. It may hide a fault.", next=Next.REVIEW) for problem in problems]
    if not checks:
        checks = [replace(blank, reason=f"The store '{store.location}' has no run newer than fleet.max_age.")]
    checks.sort(key=lambda row: (row.verdict.position, row.node, row.name, row.device.name or ""))
    to_rerun = [run_id for run_id, each in judged.items() if each.needs_rerun]
    shown = (runs for slot, runs in slots.items() if not ordered or slot.node in required)
    done = {each.run for runs in shown for run in runs for each in (run, *reports.reruns.get(run.run, ()))}
    return Judgement(checks, to_rerun, overruled, replace(reports.judged, runs=reports.judged.runs | done), all_states)


def store_judgement(store: Store, judgement: Judgement) -> list[Check]:
    """Store the checks and return them. If the store fails, one more row says so, and the fleet does not pass."""
    checks = judgement.checks
    try:
        # The checks go first, so that no run counts as judged without its verdict.
        add_fleet(store, checks)
        for clear in judgement.overruled:
            add_clear(store, clear)
        write_judged(store, judgement.judged)
        index_judgement(store, checks)
        save_judgement(store, judgement.states, checks, judgement.overruled)
    except StoreError as error:
        announce(why := f"This judgement could not be stored whole: {error}.")
        row = Check(checks[0].check, checks[0].checked, Verdict.INCONCLUSIVE, Next.RETRY, 3, why, name="", node="")
        return sorted([*checks, replace(row, report=checks[0].report)], key=lambda each: each.verdict.position)
    return checks


def _overrule(states: Mapping[str, NodeState], judged: Iterable[JudgedCase]) -> list[Clear]:
    """Lift the open faults whose bits most nodes turn out to give. A node on its own could not have known that."""
    shared = {each.case.attempt.run.fingerprint for each in judged if each.case.is_shared_by_most_nodes} - {None}
    clears = []
    for node, state in states.items():
        if runs := [run_id for run_id, fault in state.open_faults.items() if fault.fingerprint in shared]:
            why = "Most nodes on the platform gave the same bits."
            clears.append(Clear(new_id(), datetime.now(UTC), node, why, "trainprint", runs, by_majority=True))
            for run_id in runs:
                del state.open_faults[run_id]
    return clears


def _groups(slots: Mapping[Slot, list[Run]], reports: Reports, rerunnable: Collection[str]) -> Iterator[list[Attempt]]:
    """Yield the attempts of each workload and platform. The largest group comes first, so that it sets the baseline."""
    members: dict[tuple[str, str], list[tuple[Slot, Run]]] = defaultdict(list)
    for slot, runs in slots.items():
        for run in runs:
            if run.device_fault:
                # It is compared with nothing, and may have ended before it knew its platform.
                yield [Attempt(run)]
            elif run.fingerprint:
                members[slot.workload, key_of(run.platform)].append((slot, run))
    platforms: dict[str, list[list[tuple[Slot, Run]]]] = defaultdict(list)
    for (workload, _), group in sorted(members.items(), key=lambda item: -len({slot.node for slot, _ in item[1]})):
        # Two platforms can be the same without being equal, as when one release records a field that another lacks.
        known = platforms[workload][:_MAX_PLATFORMS_MERGED]
        if same := next((each for each in known if not each[0][1].platform.changes_to(group[0][1].platform)), None):
            same += group
        else:
            platforms[workload].append(group)
    for group in (group for groups in platforms.values() for group in groups):
        ids = {run.run for _, run in group} - reports.future - reports.old
        latest = {next((run.run for run in reversed(slots[slot]) if run.run in ids), None) for slot in dict(group)}
        yield [
            Attempt(run, reports.reruns.get(run.run, ()), run.run in latest, run.run in rerunnable) for _, run in group
        ]


def _rows_of_slot(runs: list[Run], judged: Mapping[str, JudgedCase], reports: Reports, blank: Check) -> list[Check]:
    """Give the latest run's verdict, unless an earlier run went wrong: a clean run does not erase a fault."""
    latest = runs[-1]
    chosen = _fault([judged[run.run] for run in reversed(runs) if run.run in judged], latest, reports.old)
    if chosen is None and all(run.run in reports.old for run in runs):
        return []
    if chosen is None and (why := _why_unusable(latest, reports)):
        row = replace(
            blank, reason=why, name=latest.name, run=latest.run, fingerprint=latest.fingerprint, device=latest.device
        )
        return [replace(row, node=node, workload_key=latest.workload.job_key) for node in latest.nodes]
    chosen = chosen or judged[latest.run]
    # Each of the run's hosts gets a row of its own.
    row = replace(chosen.to_check(blank.check, blank.checked), hosts=[])
    nodes = chosen.suspects if row.verdict is Verdict.CORRUPT else chosen.case.subject.run.nodes
    return [row] if nodes == [row.node] else [replace(row, node=node) for node in nodes]


def _why_unusable(run: Run, reports: Reports) -> str | None:
    if run.fingerprint is None:
        return describe_failure(run)
    if run.run in reports.future:
        return "Its last run is dated in the future: set the node's clock."
    if run.run in reports.old:
        return (
            "Its last run is dated before fleet.max_age, although it arrived after a recent one: set the node's clock."
        )
    return None


def _fault(newest_first: list[JudgedCase], latest: Run, old: Collection[str]) -> JudgedCase | None:
    """Return the worst run that went wrong. A drill counts only while it is the latest, and after any real fault."""

    def still_counts(each: JudgedCase) -> bool:
        run = each.case.attempt.run
        if each.is_drill and (run is not latest or run.run in old):
            return False
        if each.decision.verdict is Verdict.CORRUPT or (each.case.split and run.run not in old):
            return True
        has_differed = each.decision.rule in (Rule.DIFFERS, Rule.RUNS_DISAGREE, Rule.DRIFT)
        is_on_platform = each.case.reference.relation is Relation.SAME_PLATFORM and latest.run in each.case.group.runs
        return has_differed and is_on_platform and (run.run not in old or run is latest)

    return min(
        filter(still_counts, newest_first), key=lambda each: (severity(each.decision), each.is_drill), default=None
    )


def _open_faults(
    store: Store, states: Mapping[str, NodeState], rows: Mapping[Slot, Check], blank: Check
) -> dict[Slot, Check]:
    """Repeat each fault that still stands, in place of the row of a later run that was clean."""
    repeated: dict[Slot, Check] = {}
    for node, state in states.items():
        for run_id, check in sorted(state.open_faults.items()):
            run = next(readable(store.run, [run_id], []), None)
            slot = slot_of(run)._replace(node=node) if run else Slot(node, check.device.name, run_id)
            today = rows.get(slot)
            shows_a_fault = today is not None and today.verdict is Verdict.CORRUPT and not today.drill
            if today and shows_a_fault and (today.next is Next.DRAIN or check.next is not Next.DRAIN):
                continue
            notes = [STAYS_OPEN, f"Its latest run, {today.run}, would be {today.verdict}."] if today else [STAYS_OPEN]
            row = replace(check, check=blank.check, checked=blank.checked, notes=notes, report=None, expectations=[])
            if slot not in repeated or row.next is Next.DRAIN:
                repeated[slot] = row
    return repeated


def _absences(
    reports: Reports, states: Mapping[str, NodeState], required: set[str], judged: set[str]
) -> Iterator[Absence]:
    for node in (required or reports.stale.keys()) - judged:
        if last := reports.stale.get(node):
            day = f"{last[:4]}-{last[4:6]}-{last[6:8]}"
            yield Absence(
                node,
                "",
                f"Its last run, on {day}, is stale: it is older than fleet.max_age, or the node's clock is behind.",
            )
        elif node in states and states[node].last_clear:
            yield Absence(node, "", "It has not reported since it was cleared.")
        else:
            yield Absence(node, "", "It has not reported: the store has no run of it within fleet.max_age.")
    # A workload that most nodes ran was meant for all.
    recent = {slot: runs[-1] for slot, runs in reports.slots.items() if runs[-1].run not in reports.old}
    ran = {(node, slot.workload) for slot, run in recent.items() for node in run.nodes}
    present = {node for node, _ in ran}
    names = {slot.workload: run.name for slot, run in recent.items()}
    for workload, count in Counter(workload for _, workload in ran).items():
        if count > len(present) / 2:
            missing = (node for node in required & present if (node, workload) not in ran)
            yield from (
                Absence(node, names[workload], "It has no recent run of a workload that most nodes ran.")
                for node in missing
            )
