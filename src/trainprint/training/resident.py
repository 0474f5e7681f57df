"""The process that trains one job after another for a soak: `python -m trainprint.training.resident FOLDER`."""

import faulthandler
import gc
import os
import sys
import threading
import time
from pathlib import Path

from trainprint.core.job_dir import JobDir
from trainprint.training import child

NEXT_JOB, TRAINED = "next-job", "trained"
POLL_SECONDS = 0.002


def serve(job_dir: JobDir) -> int:
    """Train jobs as they are posted. Stop at the first that fails, since it may have left the device in any state."""
    is_first = True
    while True:
        while not job_dir.has(NEXT_JOB):
            time.sleep(POLL_SECONDS)
        folder = Path(job_dir.read(NEXT_JOB))
        (job_dir.folder / NEXT_JOB).unlink()
        with (folder / "rank-0.log").open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        if code := child.main(folder, None, runs_again=True):
            return code
        JobDir(folder).post(TRAINED)
        # The model must be gone before the next is built. With the libraries frozen, looking for it is quick.
        gc.collect()
        if is_first:
            gc.freeze()
        is_first = False


if __name__ == "__main__":
    faulthandler.enable()
    threading.Thread(target=child.end_with_parent, daemon=True).start()
    os._exit(serve(JobDir(Path(sys.argv[1]))))
