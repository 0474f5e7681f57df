"""The fleet now: what to drain and why, and then every node."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from trainprint.core.errors import StoreError, UsageError
from trainprint.core.text import counted
from trainprint.core.verdict import Next, Verdict
from trainprint.fleet.health import Health, State, ago, health_of, trained_at
from trainprint.fleet.hostlist import expand, fold
from trainprint.report.rendering import STATE_COLOURS, command, natural_order, render
from trainprint.store.fleets import fleet_ids, read_fleet
from trainprint.store.listing import readable
from trainprint.store.records import Check, time_of
from trainprint.store.store import Store
from trainprint.verdicts.advice import ADVICE
from trainprint.verdicts.state import NodeState
from trainprint.web.platforms import RunPlatforms

DEFAULT_MAX_AGE = "24h"
_ROWS_PER_PAGE = 100
_FILTERS = ("search", "verdict", "workload", "platform", "max_age")
_STATES = list(STATE_COLOURS)


@dataclass(frozen=True)
class NodeRow:
    name: str
    health: Health
    checks: list[Check]
    """The verdicts that count for it."""
    platforms: set[str]
    is_in_doubt: bool
    """A damaged file may hide a verdict on it."""

    @property
    def is_cleared(self) -> bool:
        return not self.checks

    @property
    def word(self) -> str:
        """The verdict that decides its state, or why there is none."""
        if (check := self.health.check) and (check.run or check.verdict is not Verdict.INCONCLUSIVE):
            return check.verdict
        return "unknown" if self.is_in_doubt else "cleared" if self.is_cleared else "silent"

    @property
    def workloads(self) -> set[str]:
        return {check.name for check in self.checks} - {""}

    @property
    def last_run(self) -> str:
        times = [trained_at(check) for check in self.checks if check.run]
        return ago(time.time() - max(times)) if times else ""


class FleetPage:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._platforms = RunPlatforms(store)
        self._store_rows: dict[str, list[str]] = {}

    def draw(
        self,
        states: Mapping[str, NodeState],
        problems: list[StoreError],
        max_age: tuple[float, str],
        asked: Mapping[str, str],
    ) -> str:
        names = sorted((name for name, state in states.items() if state.present or state.last_clear), key=natural_order)
        rows = [self._row(name, states[name], problems, max_age) for name in names]
        by_state = {state: [row for row in rows if row.health.state is state] for state in _STATES}
        last_check = next(reversed(fleet_ids(self._store)), None)
        warnings = [*map(str, problems), *self._said_of_the_store(last_check, problems)]
        state = _state_of_all(by_state, bool(warnings))
        filters = {name: asked.get(name, "").strip() for name in _FILTERS}
        found = _matching([row for own in by_state.values() for row in own], filters)
        pages = max(1, math.ceil(len(found) / _ROWS_PER_PAGE))
        page = min(pages, max(1, int(number))) if (number := asked.get("page", "")[:9]).isdecimal() else 1
        return render(
            "fleet_now.html",
            served=True,
            word=f"drain {counted(len(by_state[state]), 'node')}" if state is State.DRAIN else state,
            colour=STATE_COLOURS[state],
            subject=f"The fleet now: {counted(len(rows), 'node')}",
            reason=_summary(by_state) or f"The store '{self._store.location}' has no verdict on any node.",
            advice=self._advice(state, rows),
            time=datetime.now(UTC),
            problems=warnings,
            store=self._store.location,
            last_check=last_check and (last_check, ago(time.time() - time_of(last_check))),
            drain_list=fold(row.name for row in by_state[State.DRAIN]),
            by_state=by_state,
            groups={state: _grouped_by_reason(by_state[state]) for state in _STATES[:-1]},
            nodes=rows,
            filters=filters,
            choices=_choices(rows, filters),
            found=len(found),
            rows=found[(page - 1) * _ROWS_PER_PAGE : page * _ROWS_PER_PAGE],
            page=page,
            pages=pages,
        )

    def _row(self, name: str, state: NodeState, problems: list[StoreError], max_age: tuple[float, str]) -> NodeRow:
        checks = [*state.open_faults.values(), *state.latest.values()]
        # Reading the run of every GPU would be slow, so the newest speaks for all of its model.
        runs = {check.device.model: check.run for check in sorted(checks, key=lambda each: each.run or "") if check.run}
        health = health_of(self._store, name, state, problems, *max_age)
        return NodeRow(name, health, checks, self._platforms.names(runs.values()), is_in_doubt=bool(problems))

    def _said_of_the_store(self, fleet_id: str | None, problems: list[StoreError]) -> list[str]:
        """Return what the last fleet check could not lay at any node's door, such as a damaged run."""
        if fleet_id is None:
            return []
        if (reasons := self._store_rows.get(fleet_id)) is None:
            damage: list[StoreError] = []
            rows = next(readable(lambda name: read_fleet(self._store, name, node=""), [fleet_id], damage), None)
            if rows is None:
                return [] if problems else [str(damage[0])]
            reasons = [f"The last fleet check said: {row.reason}" for row in rows]
            self._store_rows = {fleet_id: reasons}
        return reasons

    def _advice(self, state: State, rows: Sequence[NodeRow]) -> str:
        if not rows:
            return f"Record a run on each node, and then: {command(self._store, 'fleet', 'check')}"
        return {
            State.DRAIN: "Drain",
            State.REVIEW: ADVICE[Next.REVIEW],
            State.UNKNOWN: "Find out why evidence is missing. This is not a pass.",
            State.SOUND: ADVICE[Next.NONE],
        }[state]


def _state_of_all(by_state: Mapping[State, Sequence[NodeRow]], has_warnings: bool) -> State:
    """A node that was cleared may have been retired, so it is not waited for, as in `fleet check`."""
    worst = next((state for state, rows in by_state.items() if any(not row.is_cleared for row in rows)), State.UNKNOWN)
    return State.UNKNOWN if worst is State.SOUND and has_warnings else worst


def _summary(by_state: Mapping[State, Sequence[NodeRow]]) -> str:
    cleared = sum(row.is_cleared for row in by_state[State.UNKNOWN])
    counts = {
        "to drain": len(by_state[State.DRAIN]),
        "to review": len(by_state[State.REVIEW]),
        "unknown": len(by_state[State.UNKNOWN]) - cleared,
        "cleared and not run since": cleared,
        "sound": len(by_state[State.SOUND]),
    }
    words = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return words and f"{words}."


def _grouped_by_reason(rows: Sequence[NodeRow]) -> list[list[NodeRow]]:
    """Group the nodes with the same reason, so that an upgrade of a thousand is one row."""
    groups: dict[str, list[NodeRow]] = {}
    for row in rows:
        check = row.health.check
        groups.setdefault(check.reason if check and check.exit_code else row.health.reason, []).append(row)
    return list(groups.values())


def _words_of(row: NodeRow) -> set[str]:
    return {row.word, *(check.verdict for check in row.checks if check.exit_code and check.run)}


def _matching(rows: Sequence[NodeRow], filters: Mapping[str, str]) -> list[NodeRow]:
    text, listed = filters["search"].casefold(), set()
    with suppress(UsageError):
        listed = set(expand(text))

    def is_searched_for(row: NodeRow) -> bool:
        name = row.name.casefold()
        return text in name or name in listed or any(text == (each.device.uuid or "").casefold() for each in row.checks)

    return [
        row
        for row in rows
        if is_searched_for(row)
        and filters["verdict"] in {"", row.health.state, *_words_of(row)}
        and filters["workload"] in {"", *row.workloads}
        and filters["platform"] in {"", *row.platforms}
    ]


def _choices(rows: Sequence[NodeRow], filters: Mapping[str, str]) -> dict[str, dict[str, int]]:
    """Count the nodes under each value of each filter. The chosen value is kept, even if no node has it any more."""
    counts = {
        "verdict": Counter(word for row in rows for word in _words_of(row)),
        "workload": Counter(name for row in rows for name in row.workloads),
        "platform": Counter(name for row in rows for name in row.platforms),
    }
    return {name: {value: own[value] for value in sorted({*own, filters[name]} - {""})} for name, own in counts.items()}
