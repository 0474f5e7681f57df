"""The tasks from a fleet's stored runs to its reported verdict."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from trainprint.fleet import judgement
from trainprint.fleet.judgement import Judgement, Round
from trainprint.report.pages import with_fleet_page
from trainprint.store.records import Check
from trainprint.store.store import Store
from trainprint.tasks.task import in_flow, task
from trainprint.verdicts.policy import Policy


def judge_in_task(
    store: Store, policy: Policy, max_age: timedelta, nodes: Sequence[str], ordered: Round | None = None
) -> Judgement:
    # Prefect looks through a task's arguments and results one by one, so those with a row a node are kept out of them.
    @task
    def judge_fleet() -> None:
        judged.append(judgement.judge_fleet(store, policy, max_age, nodes=nodes, ordered=ordered))

    judged: list[Judgement] = []
    judge_fleet()
    return judged[0]


def report_fleet(store: Store, judged: Judgement) -> list[Check]:
    checks = judgement.store_judgement(store, replace(judged, checks=with_fleet_page(store, judged.checks)))
    if in_flow():
        from trainprint.tasks.artifacts import publish_fleet

        publish_fleet(store, checks)
    return checks
