"""`health`, which answers in a scheduler's own exit codes. None of its own failures may drain a node."""

import argparse
import difflib
import os
import sys
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainprint.cli.output import Commands, add_command, print_json
from trainprint.core.durations import seconds_in
from trainprint.core.errors import UsageError
from trainprint.core.node_names import local_node_name, require_node_name
from trainprint.core.text import printable

if TYPE_CHECKING:
    from trainprint.fleet.health import Health

_STATES = ("sound", "review", "drain", "unknown")
_NAGIOS_WORDS = ("OK", "WARNING", "CRITICAL", "UNKNOWN")


@dataclass(frozen=True)
class Format:
    exit_codes: tuple[int, int, int, int]
    """In the order of _STATES."""
    max_bytes: int | None = None
    seconds: float | None = None
    """How long the store may take. It is below the caller's own default limit, at which some callers drain."""


_FORMATS = {
    "text": Format((0, 1, 1, 3)),
    "slurm": Format((0, 0, 1, 0), max_bytes=200, seconds=8),
    "nhc": Format((0, 0, 1, 0), max_bytes=200, seconds=3.5),
    "npd": Format((0, 0, 1, 2), max_bytes=80, seconds=3.5),
    "nagios": Format((0, 1, 2, 3), max_bytes=1000, seconds=8),
}


def register(commands: Commands) -> None:
    parser = add_command(commands, "health", _health, "Say whether a node may take work. It trains nothing.")
    parser.add_argument("--node", metavar="NAME", help="default: the scheduler's name for this node")
    parser.add_argument("--format", choices=_FORMATS, default="text", help="whose exit codes and line to give")
    parser.add_argument("--max-age", default="24h", metavar="TIME", help="an older pass is stale (default: 24h)")


def is_meant(words: Sequence[str], commands: Collection[str]) -> bool:
    """Tell whether the command line is one of `health`, even if it is misspelt."""
    if words and words[0] in commands:
        return words[0] == "health"
    return bool(difflib.get_close_matches("health", [word.lower() for word in words], cutoff=0.7))


def fail(words: Sequence[str], message: str) -> int:
    """Report trainprint's own error as `unknown`, in the format that the command line seems to ask for."""
    return _answer(_format_meant(words), "unknown", message.partition("\nSee '")[0], as_json="--json" in words)


def _format_meant(words: Sequence[str]) -> str:
    parts = [part for word in words for part in word.lower().replace("=", " ").split()]
    flags = [index for index, part in enumerate(parts) if part == "-f" or _nearest(part.lstrip("-"), ["format"], 0.7)]
    values = [parts[index + 1] for index in flags if index + 1 < len(parts)]
    named = [name for value in values if (name := _nearest(value, _FORMATS, 0.6))]
    named += [part.lstrip("-") for part in parts if part.lstrip("-") in _FORMATS]
    # Where a format was asked for and cannot be told, 0 is the only code on which no scheduler drains.
    return named[0] if named else "slurm" if flags else "text"


def _nearest(word: str, known: Collection[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)), None)


def _health(args: argparse.Namespace) -> int:
    node = require_node_name(local_node_name() if args.node is None else args.node)
    if not (max_age := seconds_in(args.max_age, max_days=3650)):
        raise UsageError(f"--max-age {args.max_age[:40]} is not a time such as 90m, 24h or 7d")
    outcome: list[Health | Exception] = []

    def look_up() -> None:
        try:
            from trainprint.fleet.health import node_health
            from trainprint.store.store import Store

            outcome.append(node_health(Store(args.store), node, max_age))
        except Exception as error:
            outcome.append(error)

    # A read from a file server that is away never returns, and nothing interrupts it.
    (reader := threading.Thread(target=look_up, daemon=True)).start()
    reader.join(seconds := _FORMATS[args.format].seconds)
    if not outcome:
        why = f"The store gave no answer in {seconds:g} s."
        os._exit(_answer(args.format, "unknown", why, as_json=args.json, node=node))
    if isinstance(health := outcome[0], Exception):
        raise health
    return _answer(args.format, health.state, health.reason, as_json=args.json, node=node, health=health)


def _answer(
    name: str, state: str, reason: str, *, as_json: bool, node: str | None = None, health: "Health | None" = None
) -> int:
    code = _FORMATS[name].exit_codes[_STATES.index(state)]
    if state == "unknown" and code == 0:
        print(f"trainprint: warning: the node's health is unknown: {printable(reason)}", file=sys.stderr, flush=True)
    if as_json:
        check = health.check if health else None
        shown = ("verdict", "next", "name", "device", "check", "checked", "run", "report")
        verdict = {key: check.to_json()[key] if check else None for key in shown}
        print_json({"node": node, "state": state, "exit_code": code, "reason": reason, **verdict})
    else:
        print(_line(name, state, reason, node), flush=True)
    return code


def _line(name: str, state: str, reason: str, node: str | None) -> str:
    reason = printable(" ".join(reason.split()))
    if name == "text":
        return f"{state.upper()}{f' {node}' if node else ''}: {reason}"
    line = f"{state}: {reason}"
    if name == "nagios":
        # Nagios reads what follows a bar as performance data.
        line = f"TRAINPRINT {_NAGIOS_WORDS[_STATES.index(state)]} - {reason.replace('|', '/')}"
    encoded, limit = line.encode(), _FORMATS[name].max_bytes or 0
    # The line's end counts as a byte too.
    return line if len(encoded) < limit else encoded[: limit - 4].decode(errors="ignore") + "..."
