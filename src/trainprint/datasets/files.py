"""Opens a user's data file, within the size limit."""

from pathlib import Path

from trainprint.core.errors import UsageError
from trainprint.core.files import read_text

MAX_FILE_BYTES = 2**30


def read_bytes(path: Path) -> bytes:
    """Read a data file. It must be a regular file, because it is read once to hash it and again to parse it."""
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


def read_data_text(path: Path) -> str:
    text = read_text(path, MAX_FILE_BYTES)
    if not text.strip():
        raise UsageError(f"{path} is empty.")
    return text
