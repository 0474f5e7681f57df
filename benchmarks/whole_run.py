"""A checked run of the default workload, start to exit, against the same training as a plain script."""

import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.commands import COMMAND, trainprint
from benchmarks.ratios import interleaved, ratio, spread

BARE = [sys.executable, "-m", "benchmarks.bare_training", str(Path(__file__).parents[1] / "conf/workload/encoder.yaml")]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PREFECT_HOME"] = f"{folder}/prefect"
        os.environ.pop("PREFECT_API_URL", None)
        first = trainprint("run", store=folder)
        bare = partial(subprocess.run, BARE, check=True, capture_output=True)
        assert math.isclose(float(bare().stdout), first["metrics"]["eval_loss"], rel_tol=1e-5), "another training"

        def checked(orchestrator: str) -> None:
            assert trainprint("run", f"orchestrator={orchestrator}", store=folder)["verdict"] == "match"

        rivals = {"bare": bare, "none": partial(checked, "none"), "prefect": partial(checked, "prefect")}
        seconds = interleaved(rivals, rounds=5, warmup=0)
    print(f"plain script: {spread(seconds['bare'])} s")
    for name in ("none", "prefect"):
        print(f"orchestrator={name}: {spread(seconds[name])} s, {ratio(seconds[name], seconds['bare'])} times")
    shown = interleaved({"help": partial(subprocess.run, [*COMMAND, "--help"], capture_output=True)}, rounds=9)
    print(f"--help: {spread(shown['help'])} s")


if __name__ == "__main__":
    main()
