"""`fleet check` calls a webhook by itself, with no server."""

import pytest

from tests.fleet.test_check import add_fleet
from tests.site import webhook
from tests.store.making import cli
from trainprint.store.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def test_only_a_failure_alerts_and_links_to_its_page(store, monkeypatch):
    monkeypatch.setenv("PREFECT_UI_URL", "https://head.test/")
    with webhook(alerts := []) as url:
        add_fleet(store, "xxx", name="<!channel>")
        assert (cli(store, "fleet", "check", f"alert.webhook={url}").code, alerts) == (0, [])
        add_fleet(store, "xxy", name="<!channel>")
        monkeypatch.setenv("TRAINPRINT_WEBHOOK", url)
        told = cli(store, "fleet", "check", "--json").json
    (alert,) = alerts
    assert (alert["verdict"], alert["drain"], alert["reason"]) == ("corrupt", ["n3"], told["reason"])
    assert alert["page"] == f"https://head.test/trainprint/verdicts/{told['check']}"
    assert alert["text"].endswith(alert["page"])


def test_a_store_that_is_away_alerts(store, tmp_path):
    (tmp_path / "store").symlink_to(tmp_path / "unmounted")
    with webhook(alerts := []) as url:
        assert cli(store, "fleet", "check", f"alert.webhook={url}").code == 3
    assert [(alert["verdict"], "unmounted" in alert["reason"]) for alert in alerts] == [("inconclusive", True)]


def test_a_failing_webhook_is_tried_again_and_costs_no_verdict_and_no_secret(store, monkeypatch):
    monkeypatch.setattr("trainprint.flows.webhook._PAUSES_SECONDS", (0, 0))
    add_fleet(store, "xxy")
    with webhook(alerts := [], status=500) as url:
        result = cli(store, "fleet", "check", "--drain", "-", f"alert.webhook={url}/s3cret")
    assert (result.code, result.out, len(alerts)) == (1, "n3\n", 2)
    assert "did not reach the webhook (it answered with status 500)" in result.err and "s3cret" not in result.err
