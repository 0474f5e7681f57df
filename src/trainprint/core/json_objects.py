"""Streams the objects in a JSON file, whether it holds JSON Lines, indented objects or arrays of objects."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from trainprint.core import files
from trainprint.core.files import bad_line

_MAX_FILE_CHARACTERS = 1 << 31
_SEPARATORS = re.compile(r"[\s,]*")
# Objects are decoded as pairs, because a dict would hide a repeated key.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)


@dataclass(frozen=True)
class JsonObject:
    path: Path
    line: int
    names: tuple[str, ...]
    values: tuple[Any, ...]
    text: str

    @property
    def pairs(self) -> Iterator[tuple[str, Any]]:
        return zip(self.names, self.values, strict=True)

    def place(self, key: str | None = None) -> str:
        """Return the file and line of the object, or of one of its keys, for a message."""
        offset = max(self.text.rfind(json.dumps(key, ensure_ascii=False)), 0) if key else 0
        line = self.line + self.text.count("\n", 0, offset)
        return f"{self.path}, line {line}"


def json_objects(path: Path, whole_text: str | None = None) -> Iterator[JsonObject]:
    """Yield each object in the file. Pass `whole_text` if the file has been read already."""
    chunks = files.read_chunks(path, _MAX_FILE_CHARACTERS) if whole_text is None else iter([whole_text])
    text, position, line, in_array = "", 0, 1, False
    while True:
        # A whole chunk is always buffered, so an object of up to that length is never cut off.
        if len(text) - position < files.CHUNK_CHARACTERS and (chunk := next(chunks, "")):
            text, position = text[position:] + chunk, 0
        if position == len(text):
            break
        start = position
        if gap := _SEPARATORS.match(text, position).end() - position:  # type: ignore[union-attr]
            position += gap
        elif text[position] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
        elif (end := text.find("}", start) + 1) and (numbers := _decode_numbers(own := text[start:end])):
            position = end
            yield JsonObject(path, line, tuple(numbers), tuple(numbers.values()), own)
        else:
            pairs, position = _decode(text, position, path, line)
            names, values = zip(*pairs, strict=True) if pairs else ((), ())
            yield JsonObject(path, line, names, values, text[start:position])
        line += text.count("\n", start, position)
    if in_array:
        raise bad_line(path, line, "the array is never closed. Was the file cut short?")


def _decode_numbers(text: str) -> dict[str, Any] | None:
    """Decode a node's results, which are numbers beside its name, three times as fast as `json` does.

    Return None for any other object. pydantic's parser would hide a repeated key, and the count of quotes shows one.
    """
    try:
        found = from_json(text)
    except ValueError:
        return None
    is_results = isinstance(found, dict) and isinstance(found.get("node"), str)
    return found if is_results and text.count('"') == 2 * len(found) + 2 else None


def _decode(text: str, start: int, path: Path, line: int) -> tuple[tuple[tuple[str, Any], ...], int]:
    if text[start] != "{":
        found = text[start : start + 40].partition("\n")[0]
        raise bad_line(path, line, f"expected a JSON object, found {found!r}.")
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        if error.pos - start >= files.CHUNK_CHARACTERS - 1024:
            cause = f"an object is longer than the limit of {files.CHUNK_CHARACTERS:,} characters"
        else:
            cause = f"not valid JSON ({error.msg.removesuffix(' at')}, at {text[error.pos : error.pos + 20]!r})"
            line += text[start : error.pos].rstrip().count("\n")
        raise bad_line(path, line, f"{cause}.") from error
    except RecursionError as error:
        raise bad_line(path, line, "values are nested too deeply for the JSON parser.") from error
    except ValueError as error:
        raise bad_line(path, line, "a number has thousands of digits.") from error
