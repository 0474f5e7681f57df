"""Keeps a training with noise, or in fp64, from leaving its checkpoints in place of the user's own."""

import functools
import hashlib
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainprint.core.overwritten import BACKUP_FOLDER, note_path


class SavedFiles:
    """Copies a file aside before it is overwritten. The parent puts it back once the training has ended."""

    def __init__(self, job_folder: str) -> None:
        self._job_folder = job_folder
        self._is_copying = False

    def watch(self) -> None:
        import torch

        Path(self._job_folder, BACKUP_FOLDER).mkdir(exist_ok=True)
        sys.addaudithook(self._see_event)
        # These two write from C++ and Rust, which raises no audit event.
        torch.save = self._watching(torch.save, "f")
        with suppress(ImportError):
            import safetensors.torch

            safetensors.torch.save_file = self._watching(safetensors.torch.save_file, "filename")

    def _watching(self, save: Any, keyword: str) -> Any:
        @functools.wraps(save)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._keep(args[1] if len(args) > 1 else kwargs.get(keyword), removes_new_file=True)
            return save(*args, **kwargs)

        return watched

    def _see_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_TRUNC:
            self._keep(arguments[0], removes_new_file=False)
        elif event == "os.rename":
            self._keep(arguments[1], removes_new_file=False)

    def _keep(self, file: Any, *, removes_new_file: bool) -> None:
        if self._is_copying or not isinstance(file, str | os.PathLike):
            return
        path = os.path.realpath(file)
        is_ours = path.startswith((os.path.realpath(self._job_folder), "/proc/", "/sys/", "/dev/"))
        if is_ours or not (os.path.isfile(path) or (removes_new_file and not os.path.exists(path))):
            return
        backup = Path(self._job_folder, BACKUP_FOLDER, hashlib.sha256(os.fsencode(path)).hexdigest())
        self._is_copying = True
        try:
            if note_path(backup, path, is_new=not os.path.exists(path)) and os.path.exists(path):
                shutil.copy2(path, backup.with_suffix(".draft"))
                os.rename(backup.with_suffix(".draft"), backup)
        finally:
            self._is_copying = False
