"""Parses metric names, which have the form `<benchmark>[:<tag>][/<model>]/<metric>[:<rank>]`."""

import re

_RANK = re.compile(r":[0-9]+\Z")


def benchmark_key(name: str) -> str:
    return name.partition("/")[0].partition(":")[0]


def without_rank(name: str) -> str:
    return _RANK.sub("", name)


def is_deterministic(name: str) -> bool:
    """Tell whether the metric is a fingerprint or a setting, which must never be rounded or averaged."""
    return "deterministic" in name.rpartition("/")[2]


def format_names(names: list[str]) -> str:
    """List the first three names for a message, and count the rest."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
