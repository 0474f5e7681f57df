"""Reads and writes lists of nodes in Slurm's notation, such as gpu[01-64,70],login1."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainprint.core.errors import UsageError
from trainprint.core.files import read_text

MAX_NODES = 100_000
_MAX_FILE_CHARACTERS = 1 << 24
_MAX_NAME_LENGTH = 255
_ENTRY = re.compile(r"(?:[^\s,\[\]]++|\[[^\[\]]*+\])++")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def require_worker_name(node: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,249}", node):
        raise UsageError(f"{node[:80]!r} cannot name a worker: use letters, digits, '.', '_' and '-'")
    return node


def host_file(text: str) -> Path | None:
    """Return the file that `text` names, or None if it is a list. A file starts with @, has a slash, or exists."""
    if text.startswith("@") or "/" in text or os.path.isfile(text):
        return Path(text.removeprefix("@")).expanduser()
    return None


def read_nodes(text: str) -> list[str]:
    """Return the node names in a list or a host file."""
    if (path := host_file(text)) is None:
        return expand(text)
    content = read_text(path, _MAX_FILE_CHARACTERS)
    # MPI's host files have `slots=8` after a name.
    words = (word for line in content.splitlines() for word in line.partition("#")[0].split())
    return expand(",".join(word for word in words if "=" not in word))


def expand(text: str) -> list[str]:
    """Expand a node list into names, each once and in the order given."""
    if _ENTRY.sub("", text).replace(",", "").strip():
        raise UsageError(f"the brackets in the node list '{text[:200]}' do not pair up")
    nodes: list[str] = []
    for entry in _ENTRY.findall(text):
        parts = re.split(r"\[(.*?)\]", entry, flags=re.DOTALL)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts[:33])]
        if len(nodes) + math.prod(map(len, choices)) > MAX_NODES:
            raise UsageError(f"the node list has more than {MAX_NODES:,} nodes")
        if len(parts) > 33 or sum(map(len, parts[::2])) > _MAX_NAME_LENGTH or not entry.isprintable():
            raise UsageError(f"{entry[:80]!r} is not a node's name")
        nodes += map("".join, itertools.product(*choices))
    if not nodes:
        raise UsageError("the node list is empty")
    return list(dict.fromkeys(nodes))


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        found = _RANGE.fullmatch(part.strip())
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise UsageError(f"'{part[:80]}' in a node list is not a number or a rising range, such as 01-64")
        span = range(int(found[1]), int(found[2] or found[1]) + 1)
        if len(numbers) + len(span) > MAX_NODES:
            raise UsageError(f"the node list has more than {MAX_NODES:,} nodes")
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers


def fold(nodes: Iterable[str]) -> str:
    """Write names as a node list, with ranges for those that end in a number. This reverses `expand`."""
    families: dict[tuple[str, int], list[int]] = {}
    for node in sorted(set(nodes)):
        stem = node.rstrip("0123456789")
        width = len(node) - len(stem)
        key = (stem, width) if 0 < width < 10 else (node, 0)
        families.setdefault(key, []).append(int(node[len(stem) :]) if key[1] else 0)
    entries = []
    for (stem, width), numbers in families.items():
        inside = ",".join(_format_ranges(numbers, width)) if width else ""
        entries.append(f"{stem}[{inside}]" if len(numbers) > 1 else stem + inside)
    return ",".join(entries)


def _format_ranges(numbers: list[int], width: int) -> Iterator[str]:
    # Consecutive numbers keep the same distance from their positions in the list.
    for _, group in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (f"{number:0{width}}" for _, number in group)
        yield f"{first}-{rest[-1]}" if rest else first
