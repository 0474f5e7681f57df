"""Writes tables in Markdown and HTML, with every cell escaped."""

import html
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from trainprint.core.text import escape_markdown, printable


def html_text(text: str) -> str:
    return html.escape(printable(text))


def heading(text: str, file_format: str) -> str:
    return f"## {escape_markdown(text)}\n" if file_format == "md" else f"<h2>{html_text(text)}</h2>\n"


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]], file_format: str) -> Iterator[str]:
    """Yield the lines of a table in `file_format`, which is "md" or "html"."""
    escape = lru_cache(1024)(escape_markdown if file_format == "md" else html_text)
    titles = [escape(title) for title in header]
    body = ([escape(cell) if isinstance(cell, str) else str(cell) for cell in row] for row in rows)
    if file_format == "md":
        yield f"| {' | '.join(titles)} |\n|{' --- |' * len(titles)}\n"
        yield from (f"| {' | '.join(cells)} |\n" for cells in body)
    else:
        yield f"<table>\n<thead>\n{_html_row(titles, 'th')}</thead>\n<tbody>\n"
        yield from (_html_row(cells, "td") for cells in body)
        yield "</tbody>\n</table>\n"


def _html_row(cells: Sequence[str], tag: str) -> str:
    return f"<tr>\n<{tag}>" + f"</{tag}>\n<{tag}>".join(cells) + f"</{tag}>\n</tr>\n"
