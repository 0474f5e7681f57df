"""Alerts on a server that has more automations than it lists at once. tests/fleet/test_live.py has the real server."""

from datetime import timedelta
from unittest.mock import Mock
from uuid import uuid4


def test_a_change_of_webhook_reaches_every_schedule():
    from prefect.events.schemas.automations import Automation

    from trainprint.flows import alerts

    saved = []
    api = Mock()
    api.read_block_document_by_name.return_value.id = uuid4()
    api.read_automations_by_name = lambda name: [each for each in saved if each.name == name]
    api.create_automation = lambda new: saved.append(Automation(id=uuid4(), **dict(new)))
    api.read_automations = lambda offset=0: saved[offset : offset + 2]
    for name in "abcde":
        alerts.watch_for_silence(api, name, timedelta(hours=1))
    api.read_block_document_by_name.return_value.id = uuid4()
    alerts.set_webhook(api, None)
    assert [call.args[1].name[-1] for call in api.update_automation.call_args_list] == list("abcde")
