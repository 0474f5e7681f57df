"""Tables in Markdown and HTML, in which every cell stays text."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from trainprint.core.text import printable

_PLAIN = re.compile(r"[A-Za-z0-9 /%+-]*(\.[0-9e%+-]+)?")
_ALWAYS_MARKUP = re.compile(r"[\\`|\[\]#]|(?<=www)\.")
_LOOSE_UNDERSCORE = re.compile(r"(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = {"&": "&amp;", "<": "&lt;", "~": "&#126;", "$": "&#36;", "://": "&#58;//"}


def markdown_text(text: str) -> str:
    """Escapes no more than could be read as markup, so that `net/port*_write_bw` stays legible in the source."""
    if _PLAIN.fullmatch(text):
        return text
    text = _ALWAYS_MARKUP.sub(r"\\\g<0>", printable(text))
    if text.count("*") > 1:
        text = text.replace("*", r"\*")
    if len(_LOOSE_UNDERSCORE.findall(text)) > 1:
        text = _LOOSE_UNDERSCORE.sub(r"\\_", text)
    for characters, entity in _ENTITIES.items():
        text = text.replace(characters, entity)
    return text


def html_text(text: str) -> str:
    return html.escape(printable(text))


def heading(text: str, file_format: str) -> str:
    return f"## {markdown_text(text)}\n" if file_format == "md" else f"<h2>{html_text(text)}</h2>\n"


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]], file_format: str) -> Iterator[str]:
    """`file_format` is md or html."""
    escape = markdown_text if file_format == "md" else html_text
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
