"""What the child process of a built-in workload is told. It may be started before this is known, and waits for it."""

import os
import time
from pathlib import Path
from typing import Self

from trainprint.settings import Section, Settings


class Job(Section):
    settings: Settings
    data_hash: str | None = None
    """Of the prepared data, which lies beside the job's file."""

    def release(self, folder: Path) -> None:
        (folder / "job.draft").write_text(self.model_dump_json())
        os.replace(folder / "job.draft", folder / "job.json")

    @classmethod
    def wait_for(cls, folder: Path) -> Self:
        while not (folder / "job.json").exists():
            if not folder.exists():
                raise SystemExit("the job was withdrawn")
            time.sleep(0.01)
        return cls.model_validate_json((folder / "job.json").read_text())


def data_file(folder: Path) -> Path:
    return folder / "data.parquet"
