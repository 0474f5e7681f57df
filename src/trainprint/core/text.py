"""Makes users' text safe to show in a terminal, a message or Markdown."""

import re

_PLAIN = re.compile(r"[A-Za-z0-9 /%+-]*(\.[0-9e%+-]+)?")
_ALWAYS_MARKUP = re.compile(r"[\\`|\[\]#]|(?<=www)\.")
_LOOSE_UNDERSCORE = re.compile(r"(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = {"&": "&amp;", "<": "&lt;", "~": "&#126;", "$": "&#36;", "://": "&#58;//"}


def quote(value: str) -> str:
    """Quote a user's value for a message, shortened to 60 characters."""
    return repr(value if len(value) <= 60 else value[:57] + "...")


def escape_markdown(text: str) -> str:
    """Escape only what could be read as markup, so that `net/port*_write_bw` stays legible in the source."""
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


def printable(text: str) -> str:
    """Replace line breaks, control codes and broken characters with their escape sequences."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."
