"""What the child process of a built-in workload is told. It may be started before this is known, and waits for it."""

import time
from pathlib import Path
from typing import Self

from trainprint.core.files import atomic_write
from trainprint.core.job_dir import JobDir
from trainprint.core.settings import Section, Settings

JOB_FILE, DATA_FILE = "job.json", "data.parquet"


class Job(Section):
    settings: Settings
    data_hash: str | None = None
    """Of the prepared data, which lies beside the job's file."""

    def release(self, folder: Path) -> None:
        with atomic_write(folder / JOB_FILE) as draft:
            draft.write_text(self.model_dump_json())

    @classmethod
    def wait_for(cls, folder: Path) -> Self:
        job_dir = JobDir(folder)
        while not job_dir.is_withdrawn():
            if job_dir.has(JOB_FILE):
                return cls.model_validate_json((folder / JOB_FILE).read_text())
            time.sleep(0.01)
        raise SystemExit("the job was withdrawn")
