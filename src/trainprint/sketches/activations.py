"""Sketches what goes into and comes out of each module, added up over the micro-batches of a step."""

import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainprint.recorder.nesting import tensors_in
from trainprint.sketches.projections import Projection, project_activation, signs_of_call
from trainprint.sketches.shards import plain_elements

Row = dict[str, Any]
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OUR_MODELS = f"{_OURS}workloads{os.sep}"
# A recurrent cell is called once for each token. Its calls from this one on share a sketch.
_MAX_CALLS_APART = 4
_MAX_TENSORS_OF_A_CALL = 8
_CALLS_OF_A_RANK = 1 << 16


class Activations:
    def __init__(self) -> None:
        self.rows: dict[tuple[Any, ...], Row] = {}
        self.draws = ""
        """Identifies the random numbers that the model has drawn in this step so far."""
        self._calls: Counter[str] = Counter()
        self._projections: dict[int, tuple[weakref.ref[torch.Tensor], int, Projection]] = {}

    def begin_model_call(self) -> None:
        self._calls.clear()
        self._projections.clear()

    def begin_call(self, name: str) -> int:
        """Return the number of this call of the module, within one call of the model."""
        self._calls[name] += 1
        return min(self._calls[name], _MAX_CALLS_APART)

    def add(self, value: Any, place: Row, module: nn.Module, rank: int) -> None:
        """Add the tensors in `value` to the rows at `place`: a step, kind, module, call, and `is_evaluation`."""
        for slot, local, projection in self._project(value):
            key = (*place.values(), slot, projection.columns)
            if (row := self.rows.get(key)) is None:
                row = self.rows[key] = place | {
                    "slot": slot,
                    "source": _source_line(module if place["kind"] == "output" else None),
                    "dtype": str(local.dtype).removeprefix("torch."),
                    "columns": projection.columns,
                    **dict.fromkeys(("values", "pooled", "squares", "total", "rows", "parts"), 0),
                    "is_finite": True,
                }
            elif place["call"] == _MAX_CALLS_APART:
                # It now depends on all that ran since its first call, so it must stand after that.
                self.rows[key] = self.rows.pop(key)
            row["values"] = row["values"] + projection.values * signs_of_call(rank * _CALLS_OF_A_RANK + row["parts"])
            row["pooled"] = row["pooled"] + projection.pooled
            row["squares"] += projection.squares
            row["total"] += projection.total
            row["rows"] += projection.rows
            row["parts"] += 1
            row["is_finite"] &= projection.is_finite
            row["draws"] = self.draws

    def _project(self, value: Any) -> Iterator[tuple[int, torch.Tensor, Projection]]:
        for slot, (_, tensor) in zip(range(_MAX_TENSORS_OF_A_CALL), tensors_in(value), strict=False):
            if (local := plain_elements(tensor)) is None or not local.numel():
                continue
            # Most inputs are the output of the module before.
            version = -1 if tensor.is_inference() else tensor._version
            known = self._projections.get(id(tensor))
            if known is None or known[0]() is not tensor or known[1] != version or version == -1:
                known = self._projections[id(tensor)] = (weakref.ref(tensor), version, project_activation(local))
            yield slot, local, known[2]


def _source_line(module: nn.Module | None) -> str | None:
    """Return where the module's `forward` is written or, if that is torch's own, the line that called it."""
    code = getattr(getattr(type(module), "forward", None), "__code__", None)
    if code and _is_model_code(code.co_filename) and code.co_name == "forward":
        return f"{_shortened(code.co_filename)}:{code.co_firstlineno}"
    frame: FrameType | None = sys._getframe()
    while frame and not _is_model_code(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{_shortened(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else None


def _is_model_code(path: str) -> bool:
    return path.startswith(_OUR_MODELS) or not path.startswith((_TORCH, _OURS, "<frozen"))


def _shortened(path: str) -> str:
    """Leave out the folders that differ between machines, since sketches travel."""
    if path.startswith(_OURS):
        return "trainprint/" + path.removeprefix(_OURS)
    return path.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
