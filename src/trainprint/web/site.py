"""Answers each page's address from one store, and keeps what is slow to read between requests."""

import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from trainprint.core.durations import seconds_in
from trainprint.core.errors import StoreError, UsageError
from trainprint.core.text import quote
from trainprint.core.verdict import worst
from trainprint.fleet.health import Health, health_of
from trainprint.report import charts, pages
from trainprint.report.history import verdicts_on_run
from trainprint.report.node_page import node_page
from trainprint.store.fleets import fleet_path, fleet_rows, read_fleet
from trainprint.store.records import ID_PATTERN
from trainprint.store.store import Store, run_path
from trainprint.verdicts.saved_states import PresentStates, present_state
from trainprint.verdicts.state import NodeState
from trainprint.web.baselines_page import baselines_page
from trainprint.web.fleet_page import DEFAULT_MAX_AGE, FleetPage

WARM_UP_SECONDS = 60
# Decoding the evidence of every row would take longer than all the rest of a fleet check's page.
_FIELDS_OF_A_FLEET_CHECK = [
    *("check", "checked", "verdict", "next", "exit_code", "reason", "name", "node", "run"),
    *("device", "changes", "metrics", "drill", "diff", "findings"),
]
Asked = Mapping[str, str]
"""The parameters in an address's path and query."""


class Site:
    """Each page's method raises `UsageError` if there is nothing at the address."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._states, self._reading_states = PresentStates(store), threading.Lock()
        self._fleet = FleetPage(store)

    def keep_warm(self) -> NoReturn:
        """Read each night's news before anybody waits for it. Every page still looks at the store for itself."""
        while True:
            with suppress(StoreError):
                if self._present_states([]):
                    self.fleet({})
                    charts.load()
            time.sleep(WARM_UP_SECONDS)

    def fleet(self, asked: Asked) -> str:
        problems: list[StoreError] = []
        return self._fleet.draw(self._present_states(problems), problems, _max_age(asked), asked)

    def node(self, asked: Asked) -> str:
        return node_page(self._store, asked.get("name", ""), [], max_age=_max_age(asked), served=True)

    def baselines(self, _: Asked) -> str:
        problems: list[StoreError] = []
        return baselines_page(self._store, self._present_states(problems), problems)

    def run(self, asked: Asked) -> str:
        store, run_id = self._store, _id(asked)
        if not store.files.exists(run_path(run_id)) and run_id not in store.unfinished_runs():
            raise self._missing("run", run_id)
        run = store.run(run_id)
        problems: list[StoreError] = []
        verdicts = verdicts_on_run(store, run, problems)
        if problems and not verdicts:
            raise problems[0]
        now = self._health(verdicts[-1].node if verdicts else run.lead_node)
        return pages.run_page(store, run, verdicts, now=now, served=True)

    def verdict(self, asked: Asked) -> str:
        store, check_id = self._store, _id(asked)
        if store.files.exists(f"checks/{check_id}.parquet"):
            checks = [store.check(check_id)]
        elif not store.files.exists(fleet_path(check_id)):
            checks = []
        elif "node" in asked:
            checks = [row for row in read_fleet(store, check_id, node=asked["node"]) if row.run == asked.get("run")]
        else:
            return pages.fleet_page(fleet_rows(store, check_id, None, _FIELDS_OF_A_FLEET_CHECK), served=True)
        if not checks:
            raise self._missing("verdict", check_id)
        return pages.check_page(store, worst(checks), now=self._health(checks[0].node), served=True)

    def _present_states(self, problems: list[StoreError]) -> dict[str, NodeState]:
        with self._reading_states:
            return self._states.read(problems)

    def _health(self, node: str) -> Health | None:
        """Return None for a node that has no page."""
        problems: list[StoreError] = []
        state = present_state(self._store, node, problems)
        return (
            health_of(self._store, node, state, problems, *_max_age({})) if state.present or state.last_clear else None
        )

    def _missing(self, noun: str, name: str) -> UsageError:
        return UsageError(
            f"the store '{self._store.location}' has no {noun} {name}. It may have been pruned, or be in another store."
        )


def _id(asked: Asked) -> str:
    if not re.fullmatch(ID_PATTERN, asked["id"], re.ASCII):
        raise UsageError(f"{quote(asked['id'])} is not the id of a run or a verdict.")
    return asked["id"]


def _max_age(asked: Asked) -> tuple[float, str]:
    text = asked.get("max_age") or DEFAULT_MAX_AGE
    if not (seconds := seconds_in(text, max_days=3650)):
        raise UsageError(f"max_age={quote(text)} is not a time such as 90m, 24h or 7d.")
    return seconds, text
