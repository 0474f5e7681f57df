"""Automations that call a webhook when a verdict is bad, or a schedule falls silent."""

import json
from datetime import timedelta
from typing import Any
from uuid import UUID

from prefect.blocks.webhook import Webhook
from prefect.client.orchestration import SyncPrefectClient
from prefect.events.actions import CallWebhook, DoNothing
from prefect.events.schemas.automations import Automation, AutomationCore, EventTrigger
from prefect.exceptions import ObjectNotFound

from trainprint.tasks.events import FAILED, FINISHED, schedule_resource

_BLOCK = "trainprint-alert"
_BAD_VERDICT = "trainprint: bad verdict"
_SILENT = "trainprint: silent schedule "


def set_webhook(api: SyncPrefectClient, url: str | None) -> None:
    """Set the webhook, or remove it with None. The URL is often secret, so it is kept in an encrypted block."""
    if url:
        webhook = Webhook.model_validate({"url": url, "headers": {"Content-Type": "application/json"}})
        webhook.save(_BLOCK, overwrite=True)
    elif block := _block(api):
        api.delete_block_document(block)
    trigger = EventTrigger.model_validate({"expect": [FAILED], "posture": "Reactive"})
    _save(api, _BAD_VERDICT, trigger, "{{ event.payload | tojson }}")
    automations: list[Automation] = []
    while page := api.read_automations(offset=len(automations)):
        automations += page
    for automation in automations:
        if automation.name.startswith(_SILENT) and isinstance(automation.trigger, EventTrigger):
            watch_for_silence(api, automation.name.removeprefix(_SILENT), automation.trigger.within)


def watch_for_silence(api: SyncPrefectClient, schedule: str, max_silence: timedelta) -> None:
    match = {"prefect.resource.id": schedule_resource(schedule)}
    trigger = EventTrigger.model_validate(
        {"expect": [FINISHED], "match": match, "posture": "Proactive", "threshold": 1, "within": max_silence}
    )
    reason = f"The schedule '{schedule}' has given no verdict for {max_silence}. Is its worker running?"
    payload = {"schema": 1, "verdict": "inconclusive", "exit_code": 3, "reason": reason, "schedule": schedule}
    _save(api, _SILENT + schedule, trigger, json.dumps(payload | {"drain": [], "text": f"trainprint: {reason}"}))


def stop_watching(api: SyncPrefectClient, schedule: str) -> None:
    for automation in api.read_automations_by_name(_SILENT + schedule):
        api.delete_automation(automation.id)


def _save(api: SyncPrefectClient, name: str, trigger: EventTrigger, payload: str) -> None:
    """Create or update an automation. An unchanged one is left alone, since an update would restart its clock."""
    block = _block(api)
    action = CallWebhook(block_document_id=block, payload=payload) if block else DoNothing()
    wanted = AutomationCore(name=name, trigger=trigger, actions=[action])
    existing = api.read_automations_by_name(name)
    if not existing:
        api.create_automation(wanted)
    elif _comparable_fields(existing[0]) != _comparable_fields(wanted):
        api.update_automation(existing[0].id, wanted)


def _comparable_fields(automation: AutomationCore) -> Any:
    return automation.enabled, automation.actions, getattr(automation.trigger, "within", None)


def _block(api: SyncPrefectClient) -> UUID | None:
    try:
        return api.read_block_document_by_name(_BLOCK, "webhook", include_secrets=False).id
    except ObjectNotFound:
        return None
