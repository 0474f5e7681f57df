"""Runs torch's own test inputs for each of its operators, forward and backward, with and without the guard.

It reports each operator whose bits the guard changes, or on which it raises an alarm or turns itself off.
"""

import itertools
import sys
import warnings
from collections import Counter
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from benchmarks.in_process_guard import guarded
from trainprint.digests.tensors import digest

SAMPLES_OF_EACH = 6


def run(info: Any, sample: Any) -> list[Any]:
    torch.manual_seed(0)
    given = tree_leaves([sample.input, sample.args, sample.kwargs])
    leaves = [each for each in given if isinstance(each, torch.Tensor) and each.requires_grad]
    outputs = [each for each in tree_leaves(info(sample.input, *sample.args, **sample.kwargs)) if torch.is_tensor(each)]
    losses = [each.to_dense().abs().sum() * 0.3 for each in outputs if each.requires_grad]
    gradients = torch.autograd.grad(losses, leaves, allow_unused=True) if losses and leaves else ()
    return [digest(each) for each in (*outputs, *gradients, torch.get_rng_state()) if each is not None]


def problems_with(info: Any, dtype: torch.dtype, device: str, counts: Counter[str]) -> set[str]:
    found = set()
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    for sample in itertools.islice(info.sample_inputs(device, dtype, requires_grad=has_gradient), SAMPLES_OF_EACH):
        try:
            expected = run(info, sample)
        except Exception:
            continue
        try:
            with guarded(every=1) as result:
                actual = run(info, sample)
        except Exception as error:
            found.add(f"raises {error!r}"[:200])
            continue
        counts.update(samples=1, replayed=result.coverage.replayed_operators)
        found |= {alarm.reason for alarm in result.alarms} | set(filter(None, [result.turned_off]))
        # Some results hold uninitialised memory, and some operators update their inputs.
        if actual != expected and not info.has_nondeterministic_output and run(info, sample) == expected:
            found.add("other bits")
    return found


def main(*names: str) -> int:
    warnings.simplefilter("ignore")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    counts: Counter[str] = Counter()
    for info in (each for each in op_db if not names or each.name in names):
        counts["operators"] += 1
        for dtype in (each for each in (torch.float32, torch.bfloat16) if each in info.supported_dtypes(device)):
            for problem in sorted(problems_with(info, dtype, device, counts))[:2]:
                counts["problems"] += 1
                print(f"{info.full_name} in {dtype}: {problem}", flush=True)
    print(
        f"{counts['operators']} operators, {counts['samples']:,} samples, {counts['replayed']:,} replays, "
        f"{counts['problems']} problems."
    )
    return int(counts["problems"] > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
