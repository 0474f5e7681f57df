"""Writes a problem as a script that needs only torch, for whoever must be convinced that the device is faulty."""

import base64
import inspect
import io
import textwrap
import zlib

import torch

from trainprint.probe import operators
from trainprint.probe.problem import Case, Problem

_HEAD = '''"""Repeats a computation that came out wrong: python THIS_FILE [DEVICE] [EXECUTIONS]

The case is '{case}'.

{description}

The operands are integers times powers of two, and are so small that no order of summation rounds. The right answer was
found with integer arithmetic. This exits 1 if any element differs from it.
"""

import base64
import io
import sys
import zlib
'''
_MAIN = """

def main(device_name: str = {device!r}, executions: str = "100") -> int:
    device = torch.device(device_name)
    if device.index is not None and device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    stored = torch.load(io.BytesIO(zlib.decompress(base64.b64decode(TENSORS))), weights_only=True)
    *operands, answer = (expand(*each, device) for each in stored)
    wrong = 0
    for execution in range(int(executions)):
        with exact_settings(tf32={tf32}):
            result = {operator}(*operands, **{options!r})
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        places = (result != answer).nonzero()
        if len(places):
            wrong += 1
            first = tuple(places[0].tolist())
            found, right = result[first].item(), answer[first].item()
            print(f"Execution {{execution}}: {{len(places)}} wrong. Element {{first}} is {{found!r}}, not {{right!r}}.")
        # An element that the next execution fails to write must not be right by chance.
        result.zero_()
    print(f"{{wrong}} of {{executions}} executions were wrong on {{device}}, with torch {{torch.__version__}}.")
    return int(wrong > 0)


TENSORS = '''
{tensors}'''

if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
"""


def script_for(case: Case, problem: Problem, device: torch.device, description: str) -> str:
    tensors = [(each.table, each.picks, each.layout) for each in (*problem.operands, problem.answer)]
    torch.save(tensors, saved := io.BytesIO())
    head = _HEAD.format(case=case.name, description=textwrap.fill(description, 120))
    main = _MAIN.format(
        device=str(device),
        tf32=case.dtype == "tf32",
        operator=problem.operator.__name__,
        options=problem.options,
        tensors=base64.encodebytes(zlib.compress(saved.getvalue())).decode(),
    )
    return head + inspect.getsource(operators).split("\n\n", 1)[1] + main
