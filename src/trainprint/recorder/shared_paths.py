"""Lists of paths or names that all the processes of a job add to, through files in the job's folder."""

import json
import os
import sys

READ_BY_WORKERS = "read-by-workers"
VARIABLES_OF_WORKERS = "variables-of-workers"
LEFT_BY_FIRST_RUN = "left-by-first-run"
_MAX_PATHS, _MAX_BYTES = 1000, 1 << 18


class SharedPaths:
    """A path is written at once, so it is kept even if its process is killed or never takes a step."""

    def __init__(self, job_folder: str | os.PathLike[str], name: str) -> None:
        self._file = os.path.join(job_folder, name)
        self._added: set[str] = set()

    def add(self, path: str) -> None:
        if path not in self._added and len(self._added) < _MAX_PATHS:
            self._added.add(path)
            with open(self._file, "a") as listed:
                if listed.tell() < _MAX_BYTES:
                    listed.write(json.dumps(path) + "\n")

    def read(self) -> list[str]:
        if not os.path.exists(self._file):
            return []
        with open(self._file) as listed:
            return list(dict.fromkeys(json.loads(line) for line in listed if line.endswith("\n")))


def is_data_worker() -> bool:
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return worker_info is not None and worker_info() is not None
