"""Reads a user's data file into bytes and text, whichever way it was saved."""

import codecs
from pathlib import Path

from trainprint.core.errors import UsageError

MAX_FILE_BYTES = 2**30

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PACKED_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
}


def bad_line(path: Path, line: int, cause: str, unit: str = "line") -> UsageError:
    return UsageError(f"{path}, {unit} {line}: {cause}")


def quote(value: str) -> str:
    """A user's value, short and printable enough for a message."""
    return repr(value if len(value) <= 60 else value[:57] + "...")


def read_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Name a data file in it.")
        size = path.stat().st_size
        if not path.is_file():
            raise UsageError(f"{path} is not a regular file. Save the data to a file first.")
        if size > MAX_FILE_BYTES:
            raise UsageError(f"{path} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}. Use a part of it.")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def decode(path: Path, raw: bytes) -> str:
    """The text, with no byte-order mark and with "\\n" at the end of each line."""
    for magic, kind in _PACKED_FORMATS.items():
        if raw.startswith(magic):
            raise UsageError(f"{path} is {kind}. Unpack it, or save it as text.")
    encoding = _find_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unify_line_ends(raw[: error.start].decode(encoding, "replace")).count("\n") + 1
        cause = f"byte 0x{raw[error.start]:02x} is not {encoding.upper()}, and a guess could change the words."
        raise bad_line(path, line, f"{cause} Save the file as UTF-8.") from error
    text = _unify_line_ends(text).replace("\ufeff", "").rstrip("\x1a")
    if "\0" in text:
        raise bad_line(path, text.count("\n", 0, text.index("\0")) + 1, "a NUL byte. This is not a text file.")
    if not text.strip():
        raise UsageError(f"{path} is empty.")
    return text


def _find_encoding(raw: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if raw.startswith(mark):
            return encoding
    start = raw[:400]
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if start[offset::2].count(0) > len(start) / 4:
            return encoding
    return "utf-8"


def _unify_line_ends(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
