"""What each workload and platform is compared with, who moved that and why, and the drifts that await a decision."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from trainprint.core.errors import StoreError
from trainprint.core.text import counted
from trainprint.core.verdict import Verdict
from trainprint.fleet.health import State
from trainprint.report.rendering import STATE_COLOURS, command, natural_order, render
from trainprint.store.baselines import RECEIPTS, Baselines, move_numbers, move_path, receipt_numbers, workload_keys
from trainprint.store.history import read_move
from trainprint.store.listing import readable
from trainprint.store.lost_baselines import describe_loss
from trainprint.store.records import ID_PATTERN, Baseline, Check
from trainprint.store.store import Store
from trainprint.verdicts.state import NodeState
from trainprint.web.platforms import platform_name

_MAX_MOVES = 10
_MAX_DRIFTS = 50
_MAX_FIELDS_NAMED = 4
_OFFER = re.compile(rf"trainprint baseline promote ({ID_PATTERN})")


@dataclass(frozen=True)
class Workload:
    key: str
    name: str
    settings: dict[str, object]
    """Those that tell it from other workloads of its name."""
    baselines: list[tuple[str, Baseline]]
    """Each with the name of its platform."""
    moves: list[Baseline]
    """The newest few, newest first."""
    move_count: int


@dataclass(frozen=True)
class Drift:
    check: Check
    nodes: list[str]
    accept: str | None
    """The command that accepts it, unless the verdict advises against that."""


def baselines_page(store: Store, states: Mapping[str, NodeState], problems: list[StoreError]) -> str:
    found = list(readable(partial(Baselines.at, store), workload_keys(store), problems))
    problems += _losses(store, found)
    current = [baseline for each in found for baseline in each.current]
    workloads = [workload for each in found if (workload := _workload(store, each, current, problems))]
    drifts = _drifts(store, states, current)
    state = State.REVIEW if drifts else State.UNKNOWN if problems or not current else State.SOUND
    waiting = f"{counted(len(drifts), 'drift')} to decide on." if drifts else "No drift awaits a decision."
    return render(
        "baselines.html",
        served=True,
        word="baselines",
        colour=STATE_COLOURS[state],
        subject=f"{counted(len(current), 'baseline')} for {counted(len(workloads), 'workload')}",
        reason=waiting if current or drifts else f"The store '{store.location}' has no baseline.",
        advice="Look into each drift. Then accept it, or undo the change that caused it." if drifts else "",
        time=datetime.now(UTC),
        problems=problems,
        drifts=drifts,
        workloads=sorted(workloads, key=lambda each: (each.name, each.key)),
    )


def _losses(store: Store, found: Sequence[Baselines]) -> list[StoreError]:
    """An older baseline must not be shown as the present one."""
    numbers = dict.fromkeys(store.files.names(RECEIPTS), 0) | {each.key: each.number for each in found}
    newest = {key: max(receipt_numbers(store, key), default=0) for key in numbers}
    paths = (move_path(key, number) for key, number in newest.items() if number > numbers[key])
    return [StoreError(describe_loss(store, path)) for path in paths if not store.files.exists(path)]


def _workload(
    store: Store, state: Baselines, current: Sequence[Baseline], problems: list[StoreError]
) -> Workload | None:
    numbers = move_numbers(store, state.key)
    moves = list(readable(partial(read_move, store, state.key), numbers[::-1][:_MAX_MOVES], problems))
    if not moves:
        return None
    own = moves[0].workload
    namesakes = (each.workload for each in current if each.name == moves[0].name)
    settings = {name: own.get(name) for other in namesakes for name in own.changes_to(other)}
    newest_first = sorted(state.current, key=lambda each: each.number, reverse=True)
    differing = dict.fromkeys(
        name for each in state.current for name in newest_first[0].platform.changes_to(each.platform)
    )
    baselines = [(platform_name(each.platform, list(differing)[:_MAX_FIELDS_NAMED]), each) for each in newest_first]
    return Workload(state.key, moves[0].name, settings, baselines, moves, len(numbers))


def _drifts(store: Store, states: Mapping[str, NodeState], current: Sequence[Baseline]) -> list[Drift]:
    alike: dict[tuple[str, str | None, str], list[Check]] = {}
    for check in (check for state in states.values() for check in state.latest.values()):
        if check.exit_code and (check.verdict is Verdict.DRIFT or _OFFER.search(check.reason)):
            # Nodes that were judged one by one differ only in the run that each offers.
            alike.setdefault((check.name, check.workload_key, _OFFER.sub("", check.reason)), []).append(check)
    drifts: list[Drift] = []
    for checks in sorted(alike.values(), key=len, reverse=True):
        newest = max(checks, key=lambda check: check.check)
        if len(drifts) < _MAX_DRIFTS and not _is_accepted(store, newest, current):
            offer = _OFFER.search(newest.reason)
            accept = (
                command(store, "baseline", "promote", offer[1], "--reason", "why it is accepted") if offer else None
            )
            drifts.append(Drift(newest, sorted({check.node for check in checks}, key=natural_order), accept))
    return drifts


def _is_accepted(store: Store, check: Check, current: Sequence[Baseline]) -> bool:
    """Tell whether the run's bits have become the baseline of its platform since the verdict."""
    return any(
        (each.key, each.fingerprint) == (run.workload.key, run.fingerprint)
        and not each.platform.changes_to(run.platform)
        for run in readable(store.run, filter(None, [check.run]), [])
        for each in current
    )
