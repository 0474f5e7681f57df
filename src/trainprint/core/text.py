"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """The text with line breaks, control codes and broken characters spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
