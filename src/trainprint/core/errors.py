"""The errors that end a command with a message and no traceback."""

import difflib
from collections.abc import Iterable


class TrainprintError(Exception):
    """Base of every error that trainprint raises on purpose."""

    exit_code = 3


class UsageError(TrainprintError, ValueError):
    """Bad usage, settings or input: the user can mend it."""

    exit_code = 2


class EvidenceError(TrainprintError):
    """Something that a verdict needs cannot be had. Never a pass."""


class DeviceUnusableError(EvidenceError):
    """An accelerator is installed, but cannot be trained on now."""


class DeviceFaultError(EvidenceError):
    """The device has shown by itself that it is faulty. Raised in a training process, this drains the node."""


class StoreError(EvidenceError):
    """The store cannot be read or written."""


class DamagedFileError(StoreError):
    """A stored file is missing, or fails its checksum."""


class LostBaselineError(DamagedFileError):
    """The store once had a newer baseline than any that it has now."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known word, after a space, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
