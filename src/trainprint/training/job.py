"""The job that a built-in workload's process trains. The process may start first, and then waits for this file."""

from pathlib import Path
from typing import Self

from trainprint.core.files import atomic_write
from trainprint.core.job_dir import JobDir
from trainprint.core.settings import Section, Settings

JOB_FILE, DATA_FILE = "job.json", "data.parquet"


class Job(Section):
    settings: Settings
    data_hash: str | None = None
    """The hash of the prepared data, which is in DATA_FILE in the same folder."""

    def release(self, folder: Path) -> None:
        with atomic_write(folder / JOB_FILE) as draft:
            draft.write_text(self.model_dump_json())

    @classmethod
    def wait_for(cls, folder: Path) -> Self:
        JobDir(folder).wait_for(JOB_FILE)
        return cls.model_validate_json((folder / JOB_FILE).read_text())
