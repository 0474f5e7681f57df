"""The tasks from a fleet's stored runs to its reported verdict."""

from collections.abc import Sequence
from datetime import timedelta

from trainprint.fleet import judgement
from trainprint.fleet.judgement import Judgement, Round
from trainprint.report.pages import with_fleet_page
from trainprint.store.fleets import add_fleet
from trainprint.store.records import Check
from trainprint.store.store import Store
from trainprint.tasks.task import in_flow, task
from trainprint.verdicts.case import Policy


def find_suspects(store: Store, policy: Policy, max_age: timedelta, nodes: Sequence[str], ordered: Round) -> list[str]:
    return judgement.judge_fleet(
        store, policy, max_age, nodes=nodes, ordered=ordered, may_move_baselines=False
    ).suspects


def judge_and_report(
    store: Store, policy: Policy, max_age: timedelta, nodes: Sequence[str], ordered: Round | None = None
) -> list[Check]:
    # A task looks through its arguments and results, one by one, so those with a row a node stay out of sight.
    @task
    def judge_fleet() -> None:
        judged.append(judgement.judge_fleet(store, policy, max_age, nodes=nodes, ordered=ordered))

    judged: list[Judgement] = []
    judge_fleet()
    return _report(store, judged[0].checks)


def _report(store: Store, checks: list[Check]) -> list[Check]:
    checks = with_fleet_page(store, checks)
    add_fleet(store, checks)
    if in_flow():
        from trainprint.tasks.artifacts import publish_fleet

        publish_fleet(store, checks)
    return checks
