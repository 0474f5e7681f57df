"""Reads text files as people save them, and the JSON objects in them, one at a time."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainprint.core.errors import UsageError

_MAX_FILE_CHARACTERS = 1 << 31
_MAX_OBJECT_CHARACTERS = 1 << 24
_UNDECODABLE = re.compile("[\udc80-\udcff]")
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
# Pairs and not a dict, which would hide a repeated key.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)


@dataclass(frozen=True)
class JsonObject:
    path: Path
    line: int
    pairs: tuple[tuple[str, Any], ...]
    text: str

    def place(self, key: str | None = None) -> str:
        """File and line, of the key if one is given."""
        offset = max(self.text.rfind(json.dumps(key, ensure_ascii=False)), 0) if key else 0
        line = self.line + self.text.count("\n", 0, offset)
        return f"{self.path}, line {line}"


def text_chunks(path: Path, chunk_characters: int, most_characters: int) -> Iterator[str]:
    """The file's text, from UTF-8, UTF-16 or UTF-32, with any line ending turned into a newline."""
    line, total = 1, 0
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            while chunk := file.read(chunk_characters):
                if not chunk.isascii() and (bad := _UNDECODABLE.search(chunk)):
                    line += chunk.count("\n", 0, bad.start())
                    raise UsageError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.")
                line, total = line + chunk.count("\n"), total + len(chunk)
                if total > most_characters:
                    raise UsageError(f"{path} is longer than the limit of {most_characters:,} characters.")
                yield chunk
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"{path} is damaged or cut short: {error}.") from error


def json_objects(path: Path) -> Iterator[JsonObject]:
    """The objects in a file of JSON Lines, of indented objects, or of arrays of them."""
    chunks = text_chunks(path, _MAX_OBJECT_CHARACTERS, _MAX_FILE_CHARACTERS)
    text, position, line, in_array = "", 0, 1, False
    while True:
        # With the longest allowed object always in view, a failure to parse is never for want of reading on.
        if len(text) - position < _MAX_OBJECT_CHARACTERS and (chunk := next(chunks, "")):
            text, position = text[position:] + chunk, 0
        if position == len(text):
            break
        start = position
        if gap := _SEPARATORS.match(text, position).end() - position:  # type: ignore[union-attr]
            position += gap
        elif text[position] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
        else:
            pairs, position = _decode(text, position, path, line)
            yield JsonObject(path, line, pairs, text[start:position])
        line += text.count("\n", start, position)
    if in_array:
        raise UsageError(f"{path}, line {line}: the array is never closed. Was the file cut short?")


def _decode(text: str, start: int, path: Path, line: int) -> tuple[tuple[tuple[str, Any], ...], int]:
    if text[start] != "{":
        found = text[start : start + 40].partition("\n")[0]
        raise UsageError(f"{path}, line {line}: expected a JSON object, found {found!r}.")
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        if error.pos - start >= _MAX_OBJECT_CHARACTERS - 1024:
            cause = f"an object is longer than the limit of {_MAX_OBJECT_CHARACTERS:,} characters"
        else:
            cause = f"not valid JSON ({error.msg.removesuffix(' at')}, at {text[error.pos : error.pos + 20]!r})"
            line += text[start : error.pos].rstrip().count("\n")
        raise UsageError(f"{path}, line {line}: {cause}.") from error
    except RecursionError as error:
        raise UsageError(f"{path}, line {line}: values are nested hundreds deep; results are flat.") from error
    except ValueError as error:
        raise UsageError(f"{path}, line {line}: a number has thousands of digits.") from error
