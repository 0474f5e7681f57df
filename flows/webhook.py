"""Calls the webhook directly, for a verdict that is given with no server."""

import os
import time
from collections.abc import Mapping
from typing import Any

import httpx

from trainprint.core.progress import announce
from trainprint.flows.server import UI_URL, is_loopback
from trainprint.report import addresses
from trainprint.report.alerts import alert_of

_PAUSES_SECONDS = (0, 1, 3)
_TIMEOUT_SECONDS = 10


def send_alert(url: str, facts: Mapping[str, Any]) -> None:
    """Warn if the alert was not delivered. No message may show the URL."""
    if (server := os.environ.get(UI_URL)) and facts.get("check"):
        facts = {**facts, "page": server.rstrip("/") + addresses.judgement(facts["check"])}
    for pause in _PAUSES_SECONDS:
        time.sleep(pause)
        try:
            # A proxy in the environment would carry even a loopback request outward.
            is_local = is_loopback(httpx.URL(url).host)
            response = httpx.post(url, json=alert_of(facts), timeout=_TIMEOUT_SECONDS, trust_env=not is_local)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            why = type(error).__name__
            continue
        if response.is_success:
            return
        why = f"it answered with status {response.status_code}"
    announce(f"warning: the alert did not reach the webhook ({why})")
