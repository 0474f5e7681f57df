"""Digests every operator of one step, for `explain`."""

import functools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainprint.digests.layouts import PLAIN_TYPES
from trainprint.digests.queue import DigestQueue
from trainprint.digests.tensors import UnreadableTensorError, describe
from trainprint.digests.value import DIGEST_BYTES
from trainprint.recorder import torch_internals
from trainprint.recorder.call_sites import source_line
from trainprint.recorder.generators import generator_digests
from trainprint.recorder.hooks import Hooks
from trainprint.recorder.kernel_choice import kernel_conditions
from trainprint.recorder.operator_roles import roles_of
from trainprint.recorder.platform import numeric_variables
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.reproducer import KeptOperator, sample_of


def trace_operators(recorder: Recorder, hooks: Hooks) -> None:
    """Trace the operators of one step, if the plan asks for that."""
    if (options := recorder.plan.operators) is not None:
        from trainprint.recorder.nonfinite_operators import NonfiniteTracer

        recorder.listener = tracer = (NonfiniteTracer if options.get("nonfinite") else OperatorTracer)(recorder, hooks)
        # From now on for the first step, since the recorder learns of that only once it is under way.
        tracer.step_begins(recorder.plan.first_step)


class StepTracer(TorchDispatchMode):
    """Sees the operators of the one step that the plan names, and knows where each was called."""

    def __init__(self, recorder: Recorder, hooks: Hooks) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        assert recorder.plan.operators is not None
        self._recorder, self._hooks, self._options = recorder, hooks, recorder.plan.operators
        self._pid: int | None = None
        self._entered = ExitStack()
        self._forward_places: dict[int, tuple[str | None, str | None]] = {}

    def step_begins(self, step: int) -> None:
        if step == self._options["step"] and self._pid is None:
            self._pid = os.getpid()
            self._entered.enter_context(self)

    def step_ends(self, step: int) -> None:
        if step == self._options["step"] and self._pid:
            self._pid = 0
            self._entered.close()
            self._save(Path(self._recorder.plan.folder, f"operators-{self._recorder.summary.rank}.json"))

    def _save(self, path: Path) -> None:
        raise NotImplementedError

    def _place(self, phase: str) -> tuple[str | None, str | None]:
        """Return the module and the source line. A backward operator has those of its forward operator."""
        if phase == "backward":
            return self._forward_places.get(torch_internals.running_node_number(), (None, None))
        stack = self._hooks.stack
        place = (stack[-1] if stack else None, source_line(sys._getframe(2)))
        self._forward_places.setdefault(torch_internals.newest_node_number(), place)
        return place


class OperatorTracer(StepTracer):
    def __init__(self, recorder: Recorder, hooks: Hooks) -> None:
        super().__init__(recorder, hooks)
        self._queue = DigestQueue()
        self._rows: list[dict[str, Any]] = []
        self._views: list[tuple[str, str | None]] = []
        """Those that the forward pass took since the last row, each with its line."""
        # By id, and weak, since a freed tensor's id passes to another.
        self._seen_by_optimizer: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    @functools.cached_property
    def _numeric_variables(self) -> str:
        """Libraries read these once, so a change in the middle of a step would move no bit."""
        return str(list(numeric_variables(uses_nccl=False).values()))

    def _save(self, path: Path) -> None:
        digests = self._queue.drain()
        values = (digests[start : start + DIGEST_BYTES].hex() for start in range(0, len(digests), DIGEST_BYTES))
        for row in self._rows:
            for tensor in (*row["inputs"], *row["outputs"]):
                tensor["digest"] = next(values)
        path.write_text(json.dumps(self._rows))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._recorder.is_capturing:
            return func(*args, **kwargs)
        roles = roles_of(func)
        if roles.skipped or self._pid != os.getpid():
            result = func(*args, **kwargs)
            if torch_internals.graph_task_id() == -1 and torch.is_grad_enabled():
                source = self._place("forward")[1]
                if func.is_view and self._pid == os.getpid() and func is not torch.ops.aten.detach.default:
                    named = roles.settings(args, kwargs).items()
                    settings = ", ".join(f"{name}={value}" for name, value in named if name != "self")
                    self._views.append((f"{func}({settings})", source))
            return result
        phase = self._hooks.phase
        module, source = self._place(phase)
        inputs = list(tensors_among(roles.read(args, kwargs)))
        conditions = kernel_conditions(inputs) | {"numeric variables": self._numeric_variables}
        if phase == "optimizer":
            # Its operators read what the one before has just written, and that was digested as an output.
            inputs = [tensor for tensor in inputs if id(tensor) not in self._seen_by_optimizer]
        row: dict[str, Any] = {
            "operator": str(func),
            "phase": phase,
            "module": module,
            "source": source,
            "generator": None,
            "arguments": roles.settings(args, kwargs),
            "conditions": conditions,
            "views": self._views,
            "host": self._recorder.summary.host,
        }
        self._views = []
        row["shapes"] = [list(describe(tensor)[1]) for tensor in tensors_among([*args, *kwargs.values()])]
        row["inputs"] = self._digest(inputs)
        row["is_fully_read"] = len(row["inputs"]) == len(inputs) and all(type(each) in PLAIN_TYPES for each in inputs)
        if roles.random:
            row["generator"] = self._generator_state(args, kwargs)
        kept = KeptOperator(func, args, kwargs) if self._is_kept() else None

        result = func(*args, **kwargs)

        outputs = list(tensors_among(roles.written(args, kwargs, result)))
        row["outputs"] = self._digest(outputs, sample=bool(self._options.get("sample")))
        if phase == "optimizer":
            self._seen_by_optimizer.update({id(tensor): tensor for tensor in outputs})
        if kept:
            kept.save(Path(self._recorder.plan.folder, "kept"), outputs, result)
        self._rows.append(row)
        return result

    @property
    def _rank(self) -> int:
        return self._recorder.summary.rank

    def _is_kept(self) -> bool:
        return self._options.get("keep") == [self._rank, len(self._rows)]

    def _digest(self, tensors: list[torch.Tensor], *, sample: bool = False) -> list[dict[str, Any]]:
        described = []
        for tensor in tensors:
            try:
                self._queue.add(tensor)
            except UnreadableTensorError:
                continue
            dtype, shape = describe(tensor)
            described.append({"dtype": dtype, "shape": shape, "sample": sample_of(tensor) if sample else None})
        return described

    def _generator_state(self, args: Any, kwargs: dict[str, Any]) -> str:
        if generator := next((item for item in (*args, *kwargs.values()) if isinstance(item, torch.Generator)), None):
            return str(hash(tuple(generator.get_state().tolist())))
        device = kwargs.get("device") or next((tensor.device for tensor in tensors_among(args)), torch.device("cpu"))
        return " ".join(state for name, state in generator_digests(device).items() if name.startswith("torch"))


def tensors_among(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(value)
