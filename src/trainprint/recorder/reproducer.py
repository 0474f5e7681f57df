"""Saves one operator's tensors, with a script that runs it again and needs only torch."""

import math
import os
from pathlib import Path
from typing import Any

import torch

from trainprint.core.plan import NUMERIC_VARIABLES
from trainprint.digests.logical_bytes import logical_bytes, unobserved
from trainprint.recorder.flag_source import flag_statements
from trainprint.recorder.nesting import tensors_in
from trainprint.recorder.tensor_copies import copy_with_layout, is_dense

SAMPLED_ELEMENTS = 1024
_SETUP = '''"""Runs {operator} again on saved inputs. Needs only torch: python reproduce.py [REPEATS]

Saved with torch {version}. Exits 1 if {failure}.
"""

import os
import sys
from pathlib import Path

for name, value in {variables!r}.items():
    os.environ.setdefault(name, value)

import torch

{flags}


def run(rolled_dims=()):
    saved = torch.load(Path(__file__).with_name("inputs.pt"), weights_only=True)
    tensors = saved["tensors"]
    for tensor, dims in zip(tensors, rolled_dims):
        for dim in dims:
            tensor.copy_(tensor.roll(1, dim))
    {restore_generator}
    args = [{args}]
    kwargs = {{{kwargs}}}
    result = torch.ops.{operator}(*args, **kwargs)
    return {outputs}


def bits(outputs):
    dense = [each.to_dense() if each.layout != torch.strided else each for each in outputs]
    flat = [each.cpu().reshape(-1).clone(memory_format=torch.contiguous_format) for each in dense]
    return torch.cat([each.view(torch.uint8) for each in flat])


def is_among(result, results):
    return any(torch.equal(result, each) for each in results)


repeats = int(sys.argv[1]) if len(sys.argv) > 1 else 20
'''
_REPEATED = """results = []
for _ in range(repeats):
    if not is_among(result := bits(run()), results):
        results.append(result)
saved_result = bits(torch.load(Path(__file__).with_name("outputs.pt"), weights_only=True))
print(f"torch {{torch.__version__}}: {{len(results)}} different result(s) in {{repeats}} runs of {operator}")
print("The saved result is", "among them." if is_among(saved_result, results) else "not among them.")
sys.exit(0 if len(results) == 1 and is_among(saved_result, results) else 1)
"""
_ROLLED = """failures = 0
for _ in range(repeats):
    (plain,), (rolled,) = run(), run({rolled_dims})
    failures += not torch.equal(bits([plain.roll([1] * plain.dim(), list(range(plain.dim())))]), bits([rolled]))
print(f"torch {{torch.__version__}}: a sum depended on its place in the result in {{failures}} of {{repeats}} runs")
sys.exit(1 if failures else 0)
"""


class KeptOperator:
    """Made before the operator runs, since it may overwrite its inputs."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._operator = operator
        self._tensors: list[torch.Tensor] = []
        self._originals: list[torch.Tensor] = []
        self._args = ", ".join(map(self._source, args))
        self._kwargs = ", ".join(f"{name!r}: {self._source(value)}" for name, value in kwargs.items())
        self._device = self._tensors[0].device if self._tensors else torch.device("cpu")
        on_cpu = self._device.type == "cpu"
        self._generator = (torch if on_cpu else torch.get_device_module(self._device)).get_rng_state()

    def save(self, folder: Path, outputs: list[torch.Tensor], result: Any) -> None:
        failure = "the results vary, or are not the saved result"
        self._save(folder, _REPEATED, failure=failure, outputs=self._expression_for(outputs, result))
        with unobserved():
            torch.save([each.detach().clone() for each in outputs], folder / "outputs.pt")
            for position, each in enumerate(outputs):
                (folder / f"output-{position}.bin").write_bytes(bytes_of(each))

    def save_rolled(self, folder: Path, rolled_dims: list[list[int]]) -> None:
        """Save a matrix product whose result must only move when these dimensions of its operands are rolled."""
        failure = "rolling the rows and columns changes a sum"
        self._save(folder, _ROLLED, failure=failure, outputs="[result]", rolled_dims=rolled_dims)

    def _save(self, folder: Path, test: str, **fields: Any) -> None:
        folder.mkdir(exist_ok=True)
        with unobserved():
            torch.save({"tensors": self._tensors, "generator": self._generator}, folder / "inputs.pt")
        module = "torch" if self._device.type == "cpu" else f"torch.{self._device.type}"
        script = (_SETUP + test).format(
            operator=self._operator,
            version=torch.__version__,
            variables={name: os.environ[name] for name in NUMERIC_VARIABLES if name in os.environ},
            flags="\n".join(flag_statements()),
            restore_generator=f'{module}.set_rng_state(saved["generator"])',
            args=self._args,
            kwargs=self._kwargs,
            **fields,
        )
        (folder / "reproduce.py").write_text(script)

    def _expression_for(self, outputs: list[torch.Tensor], result: Any) -> str:
        places = {id(tensor): f"tensors[{position}]" for position, tensor in enumerate(self._originals)}
        places |= {id(tensor): f"result{path}" for path, tensor in tensors_in(result)}
        return f"[{', '.join(places[id(tensor)] for tensor in outputs)}]"

    def _source(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            self._originals.append(value)
            self._tensors.append(_copy(value))
            return f"tensors[{len(self._tensors) - 1}]"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._source, value))}]"
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        return "None" if isinstance(value, torch.Generator) else repr(value)


def sample_of(tensor: torch.Tensor) -> str | None:
    """Return evenly spread elements as hex, which is enough to measure a difference on another machine."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    with unobserved():
        return bytes_of(tensor.reshape(-1)[:: max(1, tensor.numel() // SAMPLED_ELEMENTS)][:SAMPLED_ELEMENTS]).hex()


def bytes_of(tensor: torch.Tensor) -> bytes:
    return logical_bytes(tensor).reshape(-1).view(torch.uint8).cpu().numpy().tobytes()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with unobserved():
        return copy_with_layout(tensor) if is_dense(tensor) else tensor.detach().clone()
