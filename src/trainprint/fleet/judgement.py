"""The verdict on each node, device and workload of a fleet."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from trainprint.comparison.runs import Comparison
from trainprint.core.errors import StoreError
from trainprint.fleet.evidence import Slot, gather, slot_of
from trainprint.fleet.group import Group
from trainprint.fleet.memory import remember
from trainprint.fleet.reasons import COMPARED, reason, unfinished
from trainprint.fleet.voting import Ruling
from trainprint.store.baselines import changes_between
from trainprint.store.listing import readable
from trainprint.store.records import Check, Run, key_of, new_id
from trainprint.store.store import Store
from trainprint.verdicts import suites
from trainprint.verdicts.case import Policy
from trainprint.verdicts.replicas import examine_split
from trainprint.verdicts.rules import VERDICTS, exit_code, next_action

_STANDS = "This stands until 'trainprint fleet clear'."
_ALONE = "No other node ran this workload on this platform."
_NEEDS_A_PERSON = {
    "damaged",
    "baseline_suspect",
    "either_node",
    "own_baseline",
    "tie",
    "too_few",
    "no_baseline",
    "unfit",
}
_WORTH_A_RERUN = {"corrupt", "differs", "slow", "either_node", "tie"}
_MAX_PLATFORMS_MERGED = 32


@dataclass(frozen=True)
class Absence:
    node: str
    name: str
    reason: str


@dataclass(frozen=True)
class Round:
    """What `fleet run` ordered. Earlier runs then still vote, but no node passes by one."""

    runs: Collection[str]
    absences: Sequence[Absence] = ()


@dataclass(frozen=True)
class Judgement:
    checks: list[Check]
    """Worst first, and never empty."""
    suspects: list[str] = field(default_factory=list)
    """The runs about which a rerun would tell more."""


def judge_fleet(
    store: Store,
    policy: Policy,
    max_age: timedelta,
    *,
    nodes: Sequence[str] = (),
    ordered: Round | None = None,
    may_move_baselines: bool = True,
) -> Judgement:
    """The caller stores the checks. `nodes` are those that must have reported."""
    return _Judge(store, policy, max_age, nodes, ordered).judge(may_move_baselines)


class _Judge:
    def __init__(
        self, store: Store, policy: Policy, max_age: timedelta, nodes: Sequence[str], ordered: Round | None
    ) -> None:
        self._store, self._policy, self._nodes, self._round = store, policy, set(nodes), ordered
        self._id, self._now = new_id(), datetime.now(UTC)
        self._problems: list[StoreError] = []
        self._memory = remember(store, self._problems)
        self._ordered = set(ordered.runs if ordered else ())
        self._evidence = gather(store, max_age, self._memory, self._ordered, self._problems)
        self._groups: dict[str, Group] = {}
        self._suspects: list[str] = []

    def judge(self, may_move: bool) -> Judgement:
        slots = self._evidence.slots
        if self._round:
            workloads = {slot.workload for slot, runs in slots.items() if runs[-1].run in self._ordered}
            slots = {slot: runs for slot, runs in slots.items() if slot.workload in workloads}
        self._vote(slots, may_move)
        rows = {slot: self._verdict(runs) for slot, runs in slots.items()}
        if self._round:
            rows = {
                slot: row
                for slot, row in rows.items()
                if slots[slot][-1].run in self._ordered or (row.verdict == "corrupt" and slot.node in self._nodes)
            }
        self._add_standing(rows)
        checks = [*rows.values(), *self._absent(rows)]
        checks += [self._row("", "", f"{problem}. It may hide a fault.", next="review") for problem in self._problems]
        if not checks:
            checks = [self._row("", "", f"The store '{self._store.location}' has no run newer than fleet.max_age.")]
        checks.sort(key=lambda row: (VERDICTS.index(row.verdict), row.node, row.name, row.device.get("name") or ""))
        return Judgement(checks, self._suspects)

    def _vote(self, slots: dict[Slot, list[Run]], may_move: bool) -> None:
        members: dict[tuple[str, str], list[tuple[Slot, Run]]] = defaultdict(list)
        for slot, runs in slots.items():
            for run in runs:
                if run.fingerprint:
                    members[slot.workload, key_of(run.platform)].append((slot, run))
        # The largest first: where a workload has no baseline, that group gives it one.
        platforms: dict[str, list[list[tuple[Slot, Run]]]] = defaultdict(list)
        for (workload, _), group in sorted(members.items(), key=lambda item: -len({slot.node for slot, _ in item[1]})):
            # Releases record different fields, and a field that one lacks is no change.
            known = platforms[workload][:_MAX_PLATFORMS_MERGED]
            same = next(
                (each for each in known if not changes_between(each[0][1].platform, group[0][1].platform)), None
            )
            if same is None:
                platforms[workload].append(group)
            else:
                same += group
        for group in (group for groups in platforms.values() for group in groups):
            runs = [run for _, run in group]
            ids = {run.run for run in runs} - self._evidence.future
            latest = {next((run.run for run in reversed(slots[slot]) if run.run in ids), "") for slot in dict(group)}
            runs += [self._evidence.reruns[run.run] for run in runs if run.run in self._evidence.reruns]
            judged = Group(self._store, runs, latest, self._policy, may_move=may_move)
            self._groups |= dict.fromkeys((run.run for run in runs), judged)

    def _verdict(self, runs: list[Run]) -> Check:
        """The latest run's, unless an earlier one or a rerun shows a fault: a clean run erases none."""
        latest, reruns = runs[-1], self._evidence.reruns
        pairs = [(run, reruns.get(run.run)) for run in reversed(runs) if run.fingerprint]
        pairs += [(rerun, run) for run, rerun in pairs if rerun]
        for rule in ("corrupt", "differs"):
            for run, other in pairs:
                group = self._groups[run.run]
                if group.ruling(run).rule == rule and (rule == "corrupt" or group is self._groups.get(latest.run)):
                    return self._check(run, other, group.ruling(run))
        if split := next((run for run, _ in pairs if run.replica_split), None):
            return self._split(split)
        if latest.run in self._evidence.future:
            return self._row(latest.node, latest.name, "Its run is dated in the future: set the node's clock.", latest)
        if not latest.fingerprint:
            return self._row(latest.node, latest.name, unfinished(latest), latest)
        group, rerun = self._groups[latest.run], reruns.get(latest.run)
        ruling = group.ruling(latest)
        if ruling.verdict == "drift" and self._policy.check.allow_drift and not group.why_drift_stands:
            ruling = replace(ruling, rule="allowed_drift")
        if ruling.rule in ("match", "baselined", "allowed_drift"):
            if all(group.is_slow(run) for run in (latest, rerun) if run):
                ruling = replace(ruling, verdict="slow", rule="slow")
            elif unmet := self._unmet(latest):
                words = f"An expectation of yours fails: {unmet}."
                return self._row(latest.node, latest.name, words, latest, verdict="unmet", next="review", exit_code=1)
        return self._check(latest, rerun, ruling)

    def _split(self, run: Run) -> Check:
        """Replicas that disagree with each other need no peer to show a fault."""
        split = examine_split(run, None)
        verdict = {"one_host": "corrupt", "several_hosts": "inconclusive", "platform": "drift"}[split.blame]
        if verdict != "drift" and run.workload.get("determinism") != "strict":
            verdict = "nondeterministic"
        node, device = _origin(run, split.divergence.rank) if verdict == "corrupt" else (run.node, run.device)
        outcome = {"verdict": verdict, "next": next_action(verdict), "exit_code": exit_code(verdict)}
        return self._row(
            node, run.name, split.words, run, device=device, divergence=asdict(split.divergence), **outcome
        )

    def _unmet(self, run: Run) -> object | None:
        expectations = self._policy.expectations
        if not (expectations.steps or expectations.run):
            return None
        return next((each for each in suites.validate_run(run, None, expectations).users if not each.success), None)

    def _check(self, run: Run, other: Run | None, ruling: Ruling) -> Check:
        group, node, device, divergence = self._groups[run.run], run.node, run.device, None
        comparison = group.comparison(ruling.against, run) if ruling.against and ruling.rule in COMPARED else None
        if isinstance(comparison, Comparison) and comparison.divergence:
            hosts = {rank["rank"]: rank["host"] for rank in run.ranks}
            divergence = asdict(comparison.divergence) | {"host": hosts[comparison.divergence.rank]}
            if ruling.verdict == "corrupt":
                node, device = _origin(run, comparison.divergence.rank)
        is_alone = not group.damage and group.tally.voters == 1
        if other is None and run.run in self._ordered:
            self._suspects += [run.run] * (ruling.rule in _WORTH_A_RERUN or (is_alone and ruling.rule == "drift"))
        notes = [*run.notes, *[_ALONE] * is_alone]
        recurrence = None
        if ruling.verdict == "corrupt":
            recurrence = _recurrence(run, other, group.runs[ruling.against or ""])
            if peers := len(group.tally.votes.get(run.fingerprint or "", set()) - {run.node}):
                notes.append(f"{peers:,} more nodes have the same wrong bits: look for a cause that they share.")
            notes.append(_STANDS)
        is_allowed = ruling.rule == "allowed_drift"
        return self._row(
            node,
            run.name,
            reason(ruling, run, group, comparison, recurrence),
            run,
            verdict=ruling.verdict,
            recurrence=recurrence,
            next="none" if is_allowed else "review" if ruling.rule in _NEEDS_A_PERSON else next_action(ruling.verdict),
            exit_code=0 if is_allowed else exit_code(ruling.verdict),
            rerun=other.run if other else None,
            baseline=ruling.against,
            changes=group.changes,
            device=device,
            divergence=divergence,
            notes=notes,
        )

    def _add_standing(self, rows: dict[Slot, Check]) -> None:
        for run_id, check in sorted(self._memory.standing.items(), reverse=True):
            if self._round and check.node not in self._nodes:
                continue
            run = next(readable(self._store.run, [run_id], []), None)
            slot = slot_of(run) if run else Slot(check.node, check.device.get("name"), run_id)
            today = rows.get(slot)
            if today and today.verdict == "corrupt" and today.node == check.node:
                continue
            if today and today.node != check.node:
                slot, today = slot._replace(node=check.node), None
            notes = [_STANDS, *([f"Its latest run, {today.run}, would be {today.verdict}."] if today else [])]
            rows[slot] = replace(check, check=self._id, checked=self._now, notes=notes, report=None, expectations=[])

    def _absent(self, rows: dict[Slot, Check]) -> Iterator[Check]:
        slots, stale = self._evidence.slots, self._evidence.stale
        if self._round:
            yield from (self._row(each.node, each.name, each.reason) for each in self._round.absences)
            return
        for node in (self._nodes or stale.keys()) - {slot.node for slot in rows}:
            if node in stale:
                yield self._row(node, "", f"Its last run, on {_day(stale[node])}, is stale: older than fleet.max_age.")
            elif node in self._memory.cleared:
                yield self._row(node, "", "It has not reported since it was cleared.")
            else:
                yield self._row(node, "", "It has not reported: the store has no run of it within fleet.max_age.")
        # A workload that most nodes ran was meant for all.
        present, ran = {slot.node for slot in slots}, {(slot.node, slot.workload) for slot in slots}
        names = {slot.workload: runs[-1].name for slot, runs in slots.items()}
        for workload, count in Counter(workload for _, workload in ran).items():
            for node in self._nodes & present if count > len(present) / 2 else ():
                if (node, workload) not in ran:
                    yield self._row(node, names[workload], "It has no recent run of a workload that most nodes ran.")

    def _row(self, node: str, name: str, why: str, run: Run | None = None, **fields: Any) -> Check:
        """Inconclusive, unless `fields` say otherwise."""
        values: dict[str, Any] = {"verdict": "inconclusive", "next": "retry", "exit_code": 3}
        if run:
            values |= {"run": run.run, "fingerprint": run.fingerprint, "device": run.device, "metrics": run.metrics}
        values |= fields
        return Check(check=self._id, checked=self._now, reason=why, name=name, node=node, **values)


def _day(run_id: str) -> str:
    return f"{run_id[:4]}-{run_id[4:6]}-{run_id[6:8]}"


def _origin(run: Run, rank: int) -> tuple[str, dict[str, Any]]:
    """What is drained is the host where it began, not all that took part."""
    began = next(entry for entry in run.ranks if entry["rank"] == rank)
    spans_hosts = len({entry["host"] for entry in run.ranks}) > 1
    return began["host"] if spans_hosts else run.node, began.get("device") or run.device


def _recurrence(run: Run, other: Run | None, standard: Run) -> str | None:
    if other is None or not other.complete:
        return None
    if other.fingerprint == standard.fingerprint:
        return "transient"
    return "persistent" if other.fingerprint == run.fingerprint else "intermittent"
