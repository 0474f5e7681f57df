"""Follows NaN and infinity through the operators of one step, back to the one that made them."""

import json
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from trainprint.digests.logical_bytes import unobserved
from trainprint.digests.tensors import describe
from trainprint.recorder import torch_internals
from trainprint.recorder.call_sites import source_line
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.operator_roles import roles_of
from trainprint.recorder.operators import StepTracer, tensors_among
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.watches.values import readable

Origin = dict[str, Any]
"""An operator's row. Its `how` is `computed`, `constant` (as for a mask), `allocated`, or `read` from outside."""


class NonfiniteTracer(StepTracer):
    """Each storage that holds a non-finite value carries its origin. What is masked away later is never asked for."""

    def __init__(self, recorder: Recorder, hooks: Hooks) -> None:
        super().__init__(recorder, hooks)
        self._origins: dict[StorageWeakRef, Origin] = {}
        self._of_loss: Origin | None = None
        self._of_update: Origin | None = None
        self._latest: Origin | None = None
        self._latest_scalar: Origin | None = None

    def step_begins(self, step: int) -> None:
        """Trace from the start if asked, since memory may be reserved long before the step that reads it."""
        super().step_begins(self._options["step"] if self._options.get("from_start") else step)
        if step == self._options["step"]:
            self._of_loss = self._of_update = self._latest_scalar = None

    def _save(self, path: Path) -> None:
        is_in_loss = self._options["nonfinite"] in ("input", "activation", "loss")
        origin = (self._of_loss or self._latest_scalar if is_in_loss else None) or self._of_update or self._latest
        path.write_text(json.dumps([origin] if origin else []))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, roles = kwargs or {}, roles_of(func)
        if self._pid != os.getpid() or self._recorder.is_capturing:
            return func(*args, **kwargs)
        phase = self._hooks.phase
        module, source = self._place(phase)
        row: Origin = {"operator": str(func), "phase": phase, "module": module, "source": source}
        if roles.skipped:
            result = func(*args, **kwargs)
            if roles.allocates:
                row |= {"source": source_line(sys._getframe(1)), "shapes": [], "inputs": [], "how": "allocated"}
                self._mark(_measured(tensors_among([result])), row)
            return result
        inputs = _measured(tensors_among(roles.read(args, kwargs)))
        result = func(*args, **kwargs)
        outputs = _measured(tensors_among(roles.written(args, kwargs, result)))
        if spoilt := [each for each in outputs if _is_nonfinite(each[1])]:
            row |= {
                "node": torch_internals.running_node_name(),
                "shapes": [list(describe(tensor)[1]) for tensor in tensors_among([*args, *kwargs.values()])],
                "inputs": [values for _, values in inputs],
                "output": spoilt[0][1],
                "arguments": roles.settings(args, kwargs),
            }
            origin = self._origin_of(row, inputs, has_infinite_scalar=any(map(_is_infinite, (*args, *kwargs.values()))))
            self._mark(spoilt, origin)
            self._note(origin, phase, is_scalar=math.prod(spoilt[0][1]["shape"]) == 1)
        return result

    def _origin_of(
        self, row: Origin, inputs: list[tuple[torch.Tensor, Origin]], *, has_infinite_scalar: bool
    ) -> Origin:
        known = [(values, self._origins.get(_storage(each))) for each, values in inputs if _is_nonfinite(values)]
        for values, origin in sorted(known, key=lambda pair: not pair[0]["nans"]):
            if origin and (values["nans"] or origin["how"] != "constant"):
                return origin
            if values["nans"]:
                return row | {"how": "read"}
        if row["output"]["nans"] or not (known or has_infinite_scalar):
            return row | {"how": "computed"}
        return next((origin for _, origin in known if origin), row | {"how": "constant"})

    def _mark(self, tensors: list[tuple[torch.Tensor, Origin]], origin: Origin) -> None:
        for tensor, values in tensors:
            self._origins[_storage(tensor)] = origin if "output" in origin else origin | {"output": values}

    def _note(self, origin: Origin, phase: str, *, is_scalar: bool) -> None:
        if phase == "optimizer":
            self._of_update = self._of_update or origin
        elif phase == "backward" and self._latest_scalar:
            # A loss is the last number that a forward pass computes.
            self._of_loss = self._of_loss or self._latest_scalar
        elif phase == "forward" and is_scalar:
            self._latest_scalar = origin
        if origin["how"] != "constant" or self._latest is None:
            self._latest = origin


def _measured(tensors: Iterable[torch.Tensor]) -> list[tuple[torch.Tensor, Origin]]:
    with unobserved():
        return [(local, _values(local)) for tensor in tensors if (local := readable(tensor)) is not None]


def _values(tensor: torch.Tensor) -> Origin:
    finite = tensor.nan_to_num(0, 0, 0)
    dtype, shape = describe(tensor)
    return {
        "dtype": dtype,
        "shape": shape,
        "nans": int(tensor.isnan().sum()),
        "infinities": int(tensor.isinf().sum()),
        "zeros": int((tensor == 0).sum()),
        "min": float(finite.min()),
        "max": float(finite.max()),
        "limit": torch.finfo(tensor.dtype).max,
    }


def _is_nonfinite(values: Origin) -> bool:
    return bool(values["nans"] or values["infinities"])


def _is_infinite(argument: Any) -> bool:
    return isinstance(argument, float) and math.isinf(argument)


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
