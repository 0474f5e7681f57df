"""Plants faults beneath the guard in every family of workloads, and counts false alarms in a million replays."""

import contextlib
import io
import itertools
import random
import sys
import tempfile
from collections import Counter

import torch

from benchmarks.faulty_operators import NowAndThen, Once, Stuck, planted
from benchmarks.in_process_guard import guarded
from benchmarks.steps import Steps
from trainprint.digests.tensors import digest

FAMILIES = ("encoder", "gpt2-small", "bert-base", "llama2-7b", "mixtral-8x7b", "resnet18", "lstm", "ctr")
PRECISIONS = {"fp32": 32, "bf16": 16}
OPERATORS = ("mm", "addmm", "bmm", "convolution", "native_layer_norm", "addcmul_", "_softmax", "sqrt")
REPLAYS = 1_000_000


def small_training(folder: str, name: str, precision: str) -> Steps:
    # The other workloads are tiny by default.
    options = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2} if name == "encoder" else {}
    return Steps(folder, name, precision=precision, batch_size=2, options=options)


def faults(steps: Steps, width: int, draw: random.Random, counts: Counter[str]) -> None:
    for operator in OPERATORS:
        once = Once(draw.randrange(8), draw.randrange(1 << 20))
        once.arm(draw.randrange(3))
        trials = [("once", once), ("now and then", NowAndThen(draw.randrange(8), 0.1, draw.randrange(1000)))]
        if operator == "mm":
            trials += [("stuck", Stuck(draw.randrange(width - 9), places)) for places in Stuck.PLACES]
        for kind, fault in trials:
            with planted(operator, fault), guarded(every=1) as result, contextlib.redirect_stderr(io.StringIO()):
                steps.take(1)
            if fault.strikes:
                is_caught = result.alarm is not None and result.alarm.verdict == "corrupt"
                counts.update({kind: 1, f"{kind}, caught": is_caught})
                if not is_caught:
                    print(f"  MISSED: {kind} in {operator}. {result.alarm} {result.coverage.left_out}", flush=True)


def changes_bits(folder: str, name: str, precision: str) -> bool:
    weights = []
    for context in (contextlib.nullcontext(), guarded(every=1)):
        steps = small_training(folder, name, precision)
        with context:
            steps.take(3)
        weights.append([digest(each) for each in steps.training.model.state_dict().values()])
    return weights[0] != weights[1]


def main(replays: int = REPLAYS) -> int:
    counts: Counter[str] = Counter()
    draw, cases = random.Random(0), list(itertools.product(FAMILIES, PRECISIONS))
    for name, precision in cases:
        with tempfile.TemporaryDirectory() as folder:
            steps, replayed = small_training(folder, name, precision), 0
            counts.update(changed=changes_bits(folder, name, precision))
            for threads in (2, 1):
                torch.set_num_threads(threads)
                with guarded(every=1) as result:
                    # Waiting threads are slow on a busy machine, so they get a tenth of the work.
                    while result.coverage.replayed_operators < replays / len(cases) * (0.9 if threads == 1 else 0.1):
                        steps.take(1)
                        assert result.has_checked, result.turned_off
                replayed += result.coverage.replayed_operators
                counts.update(false_alarms=len(result.alarms))
            coverage = result.coverage
            left_out = sorted({each for names in coverage.left_out.values() for each in names})
            print(
                f"{name} {precision}: {replayed:,} replays, {coverage.operator_share:.1%} of all. {left_out}",
                flush=True,
            )
            counts.update(replays=replayed)
            faults(steps, PRECISIONS[precision], draw, counts)
    print(f"{counts['false_alarms']} false alarms in {counts['replays']:,} replays.")
    print(f"The guard changed the bits of {counts['changed']} of {len(cases)} trainings.")
    kinds = ("once", "now and then", "stuck")
    for kind in kinds:
        print(f"Faults that strike {kind}: {counts[f'{kind}, caught']} of {counts[kind]} caught.")
    missed = sum(counts[kind] - counts[f"{kind}, caught"] for kind in kinds)
    return int(counts["false_alarms"] + counts["changed"] + missed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
