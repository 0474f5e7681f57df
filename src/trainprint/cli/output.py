"""What all commands share: the common flags, and printing a result as JSON or as text."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from rich.console import Console

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Handler = Callable[[argparse.Namespace], int]
SCHEMA = 1


def add_command(commands: Commands, name: str, handler: Handler, summary: str) -> argparse.ArgumentParser:
    """Add a command with the flags that every command takes. Its handler returns the exit code."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.add_argument("--store", help="a folder or s3:// URL (default: $TRAINPRINT_STORE, else ./trainprint-store)")
    parser.add_argument("--json", action="store_true", help="print one JSON document on stdout, all else on stderr")
    parser.set_defaults(handler=handler)
    return parser


def add_group(commands: Commands, name: str, summary: str) -> Commands:
    """Add a command that only holds sub-commands."""
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    return parser.add_subparsers(metavar="COMMAND", required=True)


def console(*, stderr: bool = False) -> "Console":
    """Return a console that prints users' text as it is, without reading markup or emoji codes."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=width)


def emit(args: argparse.Namespace, document: dict[str, Any] | list[Any], show: Callable[["Console"], None]) -> None:
    """Print a command's result: `document` under --json, and otherwise whatever `show` draws."""
    if args.json:
        print_json(document)
    else:
        show(console())


def print_json(document: dict[str, Any] | list[Any]) -> None:
    if isinstance(document, dict):
        document = {"schema": SCHEMA, **document}
    # Indenting takes Python's slow encoder, and nobody reads a thousand nodes by eye.
    indent = None if isinstance(document, dict) and len(document.get("nodes") or ()) >= 1000 else 2
    try:
        text = json.dumps(document, indent=indent, allow_nan=False)
    except ValueError:
        text = json.dumps(_without_nonfinite(document), indent=indent, allow_nan=False)
    print(text, flush=True)


def _without_nonfinite(value: Any) -> Any:
    """Replace NaN and infinity with null, since strict JSON parsers refuse them."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _without_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nonfinite(item) for item in value]
    return value
