"""Sends a start of Python to a fork server that has the slow libraries loaded, where that changes nothing.

Importing torch takes some four seconds, and the tests start hundreds of processes that need it. Once `install` has run,
`subprocess.Popen` starts stand_in.py in place of such a process, and server.py forks the process itself. A start stays
real if its environment differs from the server's in a variable that is read at import, or if REAL_START is set.

A forked process is the server's child, so tests of signals and of process trees need the `real_start` marker.
The servers use this module too, so it imports only the standard library.
"""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

REAL_START = "TRAINPRINT_TEST_REAL_START"
# What trainprint imposes on a training by default. Give it to a bare script, and that is forked too.
TRAINING_VARIABLES = {
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_TWO_THREADS = {name: "2" if name.endswith("_THREADS") else value for name, value in TRAINING_VARIABLES.items()}
_TORCH = ["numpy.random", "torch", "torch._dynamo"]
# Each server's modules and variables. A run's platform lists the packages that were imported, so a server for trainings
# loads no package that a real start would not.
SERVERS = {
    "script": (_TORCH, TRAINING_VARIABLES),
    "two-threads": (_TORCH, _TWO_THREADS),
    "workload": ([*_TORCH, "trainprint.training.loop", "trainprint.store.parquet"], TRAINING_VARIABLES),
    # Prefect itself is left out, since it reads its settings at import.
    "command": (["great_expectations", "hydra", "httpx", "matplotlib.figure", "pyarrow.parquet"], {}),
}
_SERVER_OF_MODULE = {
    "trainprint": "command",
    "trainprint.flows.job_process": "command",
    "trainprint.training.child": "workload",
    "trainprint.training.resident": "workload",
    "trainprint.selftest.campaign": "workload",
}
# These only start other processes, so their own hash seed and thread count move no bit.
_LAUNCHERS = (
    "trainprint.launch.torchrun",
    "trainprint.launch.rank_supervisor",
    "torch.distributed.run",
    "accelerate.commands.accelerate_cli",
)
_READ_AT_IMPORT = re.compile(r"(PYTHON|LD_|LC_|G?OMP_|MKL_|OPENBLAS_|NPY_|(PY)?TORCH_|TORCHDYNAMO|CUDA_|_ARGCOMPLETE)")
# A training has these by default. The servers are unbuffered anyway, and see no GPU.
_HARMLESS = re.compile(r"PYTHONUNBUFFERED|CUBLAS_WORKSPACE_CONFIG|CUDA_DEVICE_ORDER|NCCL_")
_OPTIONS_FOR_A_REAL_START = ("shell", "executable", "preexec_fn", "pass_fds")
_WORKERS_COMMAND = ["sh", "-c", 'exec "$TRAINPRINT_PYTHON" -P -m "${TRAINPRINT_JOB_MODULE:-prefect.engine}"']
_HERE = Path(__file__).parent
_real_init = subprocess.Popen.__init__


def prepare(folder, numeric_variables):
    """Write down the environment in which the servers will start. They end with this process."""
    setup = {"owner": os.getpid(), "environment": dict(os.environ), "numeric": list(numeric_variables)}
    Path(folder, "setup.json").write_text(json.dumps(setup))


def install(folder):
    """Make `subprocess.Popen` in this process use the servers of a prepared folder. Each starts at its first use."""
    setup = json.loads(Path(folder, "setup.json").read_text())

    def init(self, args, *positional, **options):
        server = None
        if isinstance(args, list | tuple) and not positional and not any(map(options.get, _OPTIONS_FOR_A_REAL_START)):
            words = [os.fspath(word) for word in args]
            if words == _WORKERS_COMMAND:
                words = [sys.executable, "-P", "-m", "trainprint.flows.job_process"]
            server = _choose_server(words, options.get("env") or os.environ, options.get("cwd") or ".", setup)
        if server is None:
            _real_init(self, args, *positional, **options)
            return
        address = _start_server(Path(folder), server, setup)
        _real_init(self, [sys.executable, "-I", "-S", _HERE / "stand_in.py", address, *words], **options)
        self.args = args

    subprocess.Popen.__init__ = init


def parse_command(words):
    """Split a Python command into its flags, its kind ("-m", "-c" or "file"), what it runs, and the arguments."""
    flags, rest = [], words[1:]
    while rest and rest[0] in ("-P", "-B", "-u"):
        flags.append(rest.pop(0))
    if len(rest) > 1 and rest[0] in ("-m", "-c"):
        return flags, rest[0], rest[1], rest[2:]
    return flags, "file", rest[0] if rest else "", rest[1:]


def split_python_path(environment):
    """Return the folder through which trainprint attaches to a script, or None, and the rest of PYTHONPATH."""
    first, _, rest = environment.get("PYTHONPATH", "").partition(os.pathsep)
    if first.endswith(os.path.join("attach", "startup")):
        return first, rest
    return None, environment.get("PYTHONPATH", "")


def _choose_server(words, environment, cwd, setup):
    program = Path(shutil.which(words[0], path=environment.get("PATH")) or "")
    is_our_python = program.parent == Path(sys.executable).parent and program.name.startswith("python")
    if environment.get(REAL_START) or not is_our_python:
        return None
    _, kind, target, _ = parse_command(words)
    if kind == "-m" and target in _LAUNCHERS:
        server, environment = "script", {**environment, **TRAINING_VARIABLES}
    elif kind == "-m" and target in _SERVER_OF_MODULE:
        server = _SERVER_OF_MODULE[target]
    elif re.search(r"\b(import|from) (\w+, )*torch\b", _read_source(kind, target, cwd)):
        server = "two-threads" if environment.get("OMP_NUM_THREADS") == "2" else "script"
    else:
        return None
    servers_own = setup["environment"] | SERVERS[server][1]
    return server if _read_at_import(environment, setup) == _read_at_import(servers_own, setup) else None


def _read_source(kind, target, cwd):
    if kind == "-c":
        return target
    path = Path(cwd, f"{target}.py" if kind == "-m" else target)
    return path.read_text(errors="replace") if path.is_file() else ""


def _read_at_import(environment, setup):
    names = [name for name in environment if name in setup["numeric"] or _READ_AT_IMPORT.match(name)]
    found = {name: environment[name] for name in names if not _HARMLESS.match(name)}
    return found | {"PYTHONPATH": split_python_path(environment)[1]}


def _start_server(folder, name, setup):
    """Start the server unless it runs already, and return its socket's path. All of xdist's workers share it."""
    address, log_path = folder / name, folder / f"{name}.log"
    with open(log_path, "ab") as log, open(folder / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not address.exists():
            # The command returns when the server listens, and leaves it in the background.
            started = subprocess.run(
                [sys.executable, "-u", _HERE / "server.py", folder, name],
                env=setup["environment"] | SERVERS[name][1] | {REAL_START: "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            assert started.returncode == 0, log_path.read_text()
    return address
