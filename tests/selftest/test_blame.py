"""`selftest --blame`, on a few of its cases. The whole campaign takes minutes."""

import pytest

from trainprint.selftest import blame_cases
from trainprint.verdicts import rules

HEALTHY, FAULTS = blame_cases.healthy_cases(), blame_cases.fault_cases()


@pytest.fixture
def campaign(cli, monkeypatch):
    def run(healthy, faults):
        monkeypatch.setattr(blame_cases, "healthy_cases", lambda: [case for case in HEALTHY if case.name in healthy])
        monkeypatch.setattr(blame_cases, "fault_cases", lambda: [case for case in FAULTS if case.name in faults])
        return cli("selftest", "--blame")

    return run


def test_healthy_changes_drain_nobody_and_faults_do_not_pass(campaign):
    assert len({case.name for case in HEALTHY}) >= 30
    result = campaign(["the hour", "a race under an unseen setting"], ["stride (gradient)", "one bit, always"])
    verdicts = [case["verdict"] for case in result.json["cases"]]
    assert verdicts == ["drift", "nondeterministic", "corrupt", "corrupt", "drift", "drift"], result.json
    assert (result.code, result.json["counts"]["faults_drained"]) == (0, 2)


def test_rules_that_blame_by_elimination_fail_it(campaign, monkeypatch):
    monkeypatch.setattr(rules, "points_to_hardware", lambda evidence: True)
    result = campaign(["the hour"], [])
    assert (result.code, result.json["goals"]) == (1, {"no_healthy_change_drains": False, "no_fault_passes": False})
