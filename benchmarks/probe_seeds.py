"""Counts the probe's false alarms on this CPU: `python -m benchmarks.probe_seeds [SEEDS]`.

Each seed is one round of every case. The seeds are dealt out among the instruction sets that the CPU has.
"""

import os
import secrets
import subprocess
import sys

import torch

from trainprint.probe.cases import cases_for
from trainprint.probe.rounds import run_round

# Each of the three libraries has a switch of its own.
INSTRUCTION_SETS = {
    "native": {},
    "AVX2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "AVX2"},
    "AVX": {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "AVX", "MKL_ENABLE_INSTRUCTIONS": "AVX"},
    "SSE": {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"},
}


def count_alarms(name: str, seeds: int) -> int:
    torch.set_num_threads(1)
    device, exact, alarms = torch.device("cpu"), 0, 0
    for seed in (secrets.randbits(48) for _ in range(seeds)):
        for trial in run_round(cases_for(device), [seed], device, 0):
            exact += not (trial.wrong or trial.skipped)
            if trial.wrong:
                alarms += 1
                print(f"seed {seed}, {trial.case.name}: {trial.wrong.kind}. {trial.wrong.description}", flush=True)
    print(f"{name} ({torch.backends.cpu.get_cpu_capability()}): {seeds} seeds, {exact:,} problems exact, {alarms} not")
    return int(alarms > 0)


def main(seeds: int = 1000) -> int:
    capability = torch.backends.cpu.get_cpu_capability()
    names = [name for name in INSTRUCTION_SETS if name == "native" or capability.startswith("AVX")]
    names = [name for name in names if name != capability]
    commands = {name: [sys.executable, "-m", __spec__.name, str(-(-seeds // len(names))), name] for name in names}
    return max(subprocess.run(commands[name], env=os.environ | INSTRUCTION_SETS[name]).returncode for name in names)


if __name__ == "__main__":
    sys.exit(count_alarms(sys.argv[2], int(sys.argv[1])) if sys.argv[2:] else main(*map(int, sys.argv[1:])))
