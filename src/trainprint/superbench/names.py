"""What the parts of a metric's name mean: `<benchmark>[:<tag>][/<model>]/<metric>[:<rank>]`."""

import re

_RANK = re.compile(r":[0-9]+\Z")


def benchmark_key(name: str) -> str:
    return name.partition("/")[0].partition(":")[0]


def without_rank(name: str) -> str:
    return _RANK.sub("", name)


def is_deterministic(name: str) -> bool:
    """Whether the metric is a fingerprint or a setting, which is only ever equal or not. A tag does not make it one."""
    return "deterministic" in name.rpartition("/")[2]


def some(names: list[str], most: int = 3) -> str:
    """The first few of a list, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
