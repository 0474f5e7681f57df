"""Spans of time, as people type them."""

import re

_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def seconds_in(text: str, *, max_days: int) -> float | None:
    """Parse `90s`, `30m`, `1.5h`, `7d`, `8w` or plain seconds. Return None for other text or a longer span."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([smhdw]?)", text)
    seconds = float(found[1]) * _UNIT_SECONDS[found[2]] if found else None
    return seconds if seconds is not None and seconds <= max_days * _UNIT_SECONDS["d"] else None
