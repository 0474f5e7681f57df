"""Reads the text files that users supply, and writes files atomically."""

import io
import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainprint.core.errors import UsageError

CHUNK_CHARACTERS = 1 << 24
# NUL, or the surrogates that stand for bytes which could not be decoded.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def bad_line(path: Path, line: int, cause: str) -> UsageError:
    return UsageError(f"{path}, line {line}: {cause}")


def read_text(path: Path, max_characters: int) -> str:
    """Return a user's text file whole, without the Ctrl-Z that DOS tools leave at its end."""
    return "".join(read_chunks(path, max_characters)).rstrip("\x1a")


def read_chunks(path: Path, max_characters: int) -> Iterator[str]:
    """Yield a user's UTF-8, UTF-16 or UTF-32 file as text, with Unix line endings and no byte-order marks."""
    line, total = 1, 0
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="surrogateescape")
            while chunk := file.read(CHUNK_CHARACTERS):
                # The two cheap tests spare most files the slow search.
                if ("\0" in chunk or not chunk.isascii()) and (bad := _NOT_TEXT.search(chunk)):
                    advice = "Save the file as UTF-8. A workbook must be exported, and an archive unpacked."
                    line += chunk.count("\n", 0, bad.start())
                    raise bad_line(path, line, f"this is not UTF-8 or UTF-16 text. {advice}")
                line, total = line + chunk.count("\n"), total + len(chunk)
                if total > max_characters:
                    raise UsageError(f"{path} is longer than the limit of {max_characters:,} characters.")
                # Files that were concatenated have a byte-order mark at each seam.
                yield chunk.replace("\ufeff", "")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is damaged or cut short: {error}.") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, so that no reader sees half a file."""
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
