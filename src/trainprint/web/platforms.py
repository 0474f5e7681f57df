"""Names platforms in a few words."""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from trainprint.core.errors import DamagedFileError
from trainprint.store.listing import readable
from trainprint.store.store import Store, run_path

_MAX_RUNS_KEPT = 50_000


def platform_name(platform: Mapping[str, Any], more_fields: Iterable[str] = ()) -> str:
    """Give the device's model, the versions of torch and the driver, and any other fields that are asked for."""
    fields = dict.fromkeys(["device_model", "torch", "driver", *more_fields])
    words = (f"{name} {platform[name]}".removeprefix("device_model ") for name in fields if platform.get(name))
    return ", ".join(words)


class RunPlatforms:
    """Remembers the platform of each run that it has read, since a verdict does not hold it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._name = functools.lru_cache(_MAX_RUNS_KEPT)(self._read)

    def names(self, run_ids: Iterable[str]) -> set[str]:
        """A run that was pruned or is damaged has no platform."""
        return set(readable(self._name, run_ids, [])) - {""}

    def _read(self, run_id: str) -> str:
        try:
            return platform_name(json.loads(self._store.read_table(run_path(run_id), ["platform"])[0][0].as_py()))
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            raise DamagedFileError(f"run {run_id} has no platform") from error
