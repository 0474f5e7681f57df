"""One call of an operator, kept so that it can run again without touching anything that the training holds."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainprint.core.memory import free_host_memory
from trainprint.digests.logical_bytes import unobserved
from trainprint.digests.queue import DigestQueue
from trainprint.probe.hardware import free_memory
from trainprint.recorder.operator_roles import roles_of
from trainprint.recorder.operators import tensors_among
from trainprint.recorder.tensor_copies import (
    copy_with_layout,
    empty_with_layout,
    in_memory_order,
    is_dense,
    span_of,
    without_repeats,
)

NO_ROOM = "there was too little free memory"
NOT_PLAIN = "their tensors are sparse, nested or otherwise not plain"
_SMALL_BYTES = 1 << 24
_Place = tuple[Any, ...]


class NotCoveredError(Exception):
    """This call cannot be checked. The message says why, and ends the sentence "Left out, since ..."."""


@dataclass(frozen=True)
class Execution:
    outputs: list[Tensor]
    digests: bytes

    @classmethod
    def of(cls, outputs: list[Tensor]) -> "Execution":
        return cls(outputs, digests_of(outputs))


class Call:
    def __init__(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.roles = roles = roles_of(operator)
        self.tensors = list(tensors_among([*args, *kwargs.values()]))
        if not all(map(is_dense, self.tensors)):
            raise NotCoveredError(NOT_PLAIN)
        self.device = self._only_device()
        self.inputs = list(tensors_among(roles.read(args, kwargs)))
        self._named = named = roles.named(args, kwargs)
        self._written = list(tensors_among([named.get(name) for name in roles.mutated]))
        self._kept: dict[_Place, Tensor] = {}
        self._generator_before: Tensor | None = None
        self._generator_after: Tensor | None = None
        # Fused attention is tagged as random even without dropout.
        self.is_random = roles.random and (roles.defaults | named).get("dropout_p") != 0

    def keep_inputs(self) -> None:
        """Keep what the operator is about to change. Call this before the training's own execution."""
        if self._written:
            places = {_place_of(each): each for each in self._written}
            _require_apart(places, self.tensors)
            require_room(self.device, 2 * bytes_spanned(places.values()))
            read = {_place_of(each) for each in (self.tensors if self.is_random else self.inputs)}
            with unobserved():
                self._kept = {place: copy_with_layout(each) for place, each in places.items() if place in read}
        if self.is_random:
            self._generator_before = self._generator.get_state()

    def outputs_of(self, result: Any) -> list[Tensor]:
        """Return what the training's own execution has written."""
        if self.is_random:
            self._generator_after = self._generator.get_state()
        return self.outputs_among(self.args, self.kwargs, result)

    def run(self) -> list[Tensor]:
        args, kwargs = self.fresh_arguments()
        with self.rewound_generator():
            return self.outputs_among(args, kwargs, self.operator(*args, **kwargs))

    def fresh_arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        """Return the arguments as they were, with a new copy of each tensor that the operator writes."""
        if not self._written:
            return self.args, self.kwargs
        with unobserved():
            copies = {
                place: copy_with_layout(self._kept[place]) if place in self._kept else empty_with_layout(each)
                for place, each in {_place_of(each): each for each in self._written}.items()
            }
        return map_tensors(lambda each: copies.get(_place_of(each), each), self.args, self.kwargs)

    def input_digests(self) -> bytes:
        return digests_of(
            [self._kept.get(_place_of(each), each) for each in self.inputs] if self._kept else self.inputs
        )

    @contextmanager
    def rewound_generator(self) -> Iterator[None]:
        if self._generator_before is None or self._generator_after is None:
            yield
            return
        now = self._generator.get_state()
        self._generator.set_state(self._generator_before)
        try:
            yield
            drawn = self._generator.get_state()
        finally:
            self._generator.set_state(now)
        with unobserved():
            if not torch.equal(drawn, self._generator_after):
                raise NotCoveredError("another thread drew from their generator meanwhile")

    @functools.cached_property
    def _generator(self) -> torch.Generator:
        generator: torch.Generator | None = self._named.get("generator")
        if generator is None and self.device.type != "cpu":
            generator = torch.get_device_module(self.device).default_generators[self.device.index]
        return generator or torch.default_generator

    def outputs_among(self, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[Tensor]:
        return list(tensors_among(self.roles.written(args, kwargs, result)))

    def _only_device(self) -> torch.device:
        """A copy between devices may still be under way when its operator returns."""
        target = self.kwargs.get("device")
        # Any other operator takes a number on the CPU along with tensors on a device.
        is_copy = target is not None or self.operator is torch.ops.aten.copy_.default
        devices = {each.device for each in self.tensors if is_copy or each.dim() or not each.is_cpu}
        if target is not None:
            devices.add(_with_index(target))
        if torch.device("meta") in devices:
            raise NotCoveredError(NOT_PLAIN)
        if len(devices) > 1 or self.kwargs.get("pin_memory"):
            raise NotCoveredError("they copy between devices")
        return devices.pop() if devices else torch.device("cpu")


def _with_index(device: torch.device) -> torch.device:
    if device.type in ("cpu", "meta") or device.index is not None:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


def map_tensors(
    change: Callable[[Tensor], Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    def changed(value: Any) -> Any:
        if isinstance(value, Tensor):
            return change(value)
        return [changed(each) for each in value] if isinstance(value, list | tuple) else value

    return changed(args), {name: changed(value) for name, value in kwargs.items()}


def digests_of(tensors: Sequence[Tensor]) -> bytes:
    """Digest each tensor as it lies in memory, which needs no copy. Only tensors of one layout are compared."""
    queue = DigestQueue()
    for each in tensors:
        if not each.is_contiguous():
            with unobserved():
                each = in_memory_order(without_repeats(each))
            require_room(each.device, 0 if each.is_contiguous() else each.nbytes)
        queue.add(each)
    return queue.drain()


def bytes_spanned(tensors: Iterable[Tensor]) -> int:
    return sum(span_of(each) * each.element_size() for each in tensors)


def require_room(device: torch.device, size: int) -> None:
    """Take at most half of what is free, since the job's other threads and processes may need some meanwhile."""
    if size > _SMALL_BYTES:
        free = free_host_memory() if device.type == "cpu" else free_memory(device)
        if free is not None and 2 * size > free:
            raise NotCoveredError(NO_ROOM)


def _place_of(tensor: Tensor) -> _Place:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _require_apart(written: dict[_Place, Tensor], tensors: list[Tensor]) -> None:
    """Separate copies of tensors that overlap would not behave as the originals do."""
    distinct = {_place_of(each): each for each in tensors}
    spans = sorted((each.data_ptr(), bytes_spanned([each]), place in written) for place, each in distinct.items())
    end_of_any = end_of_written = 0
    for start, size, is_written in spans:
        if size and start < (end_of_any if is_written else end_of_written):
            raise NotCoveredError("they write to memory that they also reach through another view")
        end_of_any = max(end_of_any, start + size)
        end_of_written = max(end_of_written, start + size) if is_written else end_of_written
