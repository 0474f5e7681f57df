"""Imposes a number of data workers on a script, for `audit --vary num_workers=A,B`."""

import functools
from typing import Any

from torch.utils.data import DataLoader

from trainprint.core.experiment import LOADER, SITES_FILE
from trainprint.recorder.shared_paths import SharedPaths

_DEFAULT_PREFETCH_FACTOR = 2


def impose_data_workers(job_folder: str, count: int) -> None:
    iterate, seen = DataLoader.__iter__, SharedPaths(job_folder, SITES_FILE)

    @functools.wraps(iterate)
    def iterate_with_workers(loader: DataLoader[Any]) -> Any:
        seen.add(LOADER)
        loader.num_workers = count
        if count:
            loader.prefetch_factor = loader.prefetch_factor or _DEFAULT_PREFETCH_FACTOR
        else:
            loader.timeout = 0
        return iterate(loader)

    DataLoader.__iter__ = iterate_with_workers  # type: ignore[method-assign]
