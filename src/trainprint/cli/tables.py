"""Plain tables and lines in which stored text stays text, control characters too."""

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from trainprint.core.text import printable, shortened

if TYPE_CHECKING:
    from rich.console import Console

_MAX_CELL_LENGTH = 400


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return printable(shortened(text, _MAX_CELL_LENGTH))


def print_line(console: "Console", text: str) -> None:
    console.print(printable(text), soft_wrap=True)


def print_table(console: "Console", headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table. Ids are never wrapped, so that they can be copied."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False, show_header=any(headers))
    for header in headers:
        table.add_column(cell(header), overflow="fold", no_wrap=header in ("run", "check", "workload"))
    for row in rows:
        table.add_row(*map(cell, row))
    console.print(table)


def print_fields(console: "Console", title: str, fields: Mapping[str, Any]) -> None:
    if known := [(f"  {name}", value) for name, value in fields.items() if value is not None]:
        console.print(f"\n{title}", style="bold")
        print_table(console, ["", ""], known)


def warn(problems: Iterable[object]) -> None:
    for problem in problems:
        print(f"trainprint: warning: {printable(str(problem))}", file=sys.stderr)


def whole_number(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 999999999")
    return int(text)
