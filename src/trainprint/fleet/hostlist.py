"""Reads and writes lists of nodes in Slurm's notation, such as gpu[01-64,70],login1."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainprint.core.errors import UsageError
from trainprint.core.files import bad_line, read_text
from trainprint.core.node_names import require_node_name
from trainprint.core.text import quote

MAX_NODES = 100_000
_MAX_FILE_CHARACTERS = 1 << 24
_MAX_NAME_LENGTH = 255
_ENTRY = re.compile(r"(?:[^\s,\[\]]++|\[[^\[\]]*+\])++")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_SLURM_CONF_LINE = re.compile(r"""NodeName=(\S++)(?>\s+(?!NodeName)\w+=(?:"[^"]*"|'[^']*'|[^\s;]*))*+""", re.I)
# MPICH writes host:8 or host:8:ifhn=address, and Open MPI writes options such as slots=8 after the host.
_HOST = re.compile(r"([\w.+\[\], -]+)(?::[0-9]+(?::\w+=[\w.-]+)*)?")
_HOST_OPTION = re.compile(r"(?!(?:node|host)(?:name|list)?s?=)[a-z][\w-]*=.+", re.IGNORECASE)
_HEADERS = {"nodelist", "nodename", "hostname", "hostnames", "node_addr"}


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
        return [require_node_name(node) for node in expand(text)]
    nodes: dict[str, None] = {}
    for number, line in enumerate(read_text(path, _MAX_FILE_CHARACTERS).split("\n"), start=1):
        try:
            for entry in _host_file_entries(line.partition("#")[0]):
                nodes |= dict.fromkeys(map(require_node_name, expand(entry)))
                if len(nodes) > MAX_NODES:
                    raise UsageError(f"the host file has more than {MAX_NODES:,} nodes")
        except UsageError as error:
            raise bad_line(path, number, str(error)) from error
    if not nodes:
        raise UsageError(f"the host file {path} names no node")
    return list(nodes)


def _host_file_entries(line: str) -> list[str]:
    """Return the node lists on one line. Raise on anything unknown, since a skipped node would go unchecked."""
    line = "=".join(part.strip() for part in line.split("="))
    if declared := _SLURM_CONF_LINE.fullmatch(line):
        line = "" if declared[1].upper() == "DEFAULT" else declared[1]
    line = line.replace(";", ",")
    _require_paired_brackets(line)
    words = [word for entry in _ENTRY.findall(line) if (word := entry.strip("\"'\u2018\u2019\u201c\u201d"))]
    if _HEADERS.intersection(word.lower() for word in words):
        if len(words) > 1:
            raise UsageError("this is a table with several columns. List only the nodes, as 'sinfo -h -o %N' does.")
        return []
    entries: list[str] = []
    for word in words:
        if entries and _HOST_OPTION.fullmatch(word):
            continue
        host = _HOST.fullmatch(word)
        # A number after a name could be a count of slots or another node.
        if not host or (entries and word.isdecimal() and not entries[0].isdecimal()):
            raise UsageError(f"{quote(word)} is not a node. Expected NAME, NAME slots=8, NAME:8 or NodeName=NAME.")
        entries.append(host[1])
    return entries


def _require_paired_brackets(text: str) -> None:
    if _ENTRY.sub("", text).replace(",", "").strip():
        raise UsageError(f"the brackets in the node list '{text[:200]}' do not pair up")


def expand(text: str) -> list[str]:
    """Expand a node list into names, each once and in the order given."""
    _require_paired_brackets(text)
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
