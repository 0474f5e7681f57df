"""How two results of one call differ, and which of them the CPU agrees with."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from trainprint.core.operators import Distance
from trainprint.digests.logical_bytes import unobserved
from trainprint.digests.ulps import distance
from trainprint.guarding.calls import Call, Execution, digests_of, map_tensors
from trainprint.recorder.reproducer import bytes_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_ELEMENTS_KEPT = 4096
_PIECE_ELEMENTS = 1 << 22
_MAX_ELEMENTS_FOR_THE_CPU = 1 << 24
# Another order of summation moves a result by a few roundings of the largest value.
_ROUNDINGS = {1: 1, 2: 4, 4: 256, 8: 256}


@dataclass(frozen=True)
class Difference:
    """It holds the first few thousand elements that differ, on the CPU."""

    output: int
    """The position of the first output that differs."""
    shape: list[int]
    count: int
    indices: Tensor
    one: Tensor
    other: Tensor
    largest_value: float

    @classmethod
    def between(cls, first: Execution, second: Execution) -> Self:
        pairs = enumerate(zip(first.outputs, second.outputs, strict=True))
        output, (one, other) = next(pair for pair in pairs if digests_of(pair[1][:1]) != digests_of(pair[1][1:]))
        with unobserved():
            one, other = _as_real(one), _as_real(other)
            shape, one, other = list(one.shape), one.reshape(-1), other.reshape(-1)
            count, places, largest = 0, [], 0.0
            for start in range(0, len(one), _PIECE_ELEMENTS):
                left, right = (each[start : start + _PIECE_ELEMENTS] for each in (one, other))
                found = (_bits(left) != _bits(right)).nonzero().flatten()
                places.append(found[: max(0, _MAX_ELEMENTS_KEPT - count)] + start)
                count += len(found)
                largest = max(largest, float(left.double().nan_to_num(0, 0, 0).abs().max()))
            flat = torch.cat(places)
            values = [_bits(each)[flat].cpu().view(each.dtype) for each in (one, other)]
            indices = torch.stack(torch.unravel_index(flat.cpu(), shape or [1]), dim=1)
        return cls(output, shape, count, indices, values[0], values[1], largest)

    @property
    def dtype(self) -> str:
        return str(self.one.dtype).removeprefix("torch.")

    @property
    def index(self) -> list[int]:
        first: list[int] = self.indices[0].tolist()
        return first[: len(self.shape)]

    @property
    def bit(self) -> int | None:
        """The one bit in which every element differs, if there is just one."""
        with unobserved():
            masks = (_bits(self.one) ^ _bits(self.other)).unique().tolist()
        mask: int = masks[0] % (1 << 8 * self.one.element_size())
        return mask.bit_length() - 1 if len(masks) == 1 and mask.bit_count() == 1 else None

    @property
    def distance(self) -> Distance | None:
        with unobserved():
            found = distance(self.dtype, bytes_of(self.one), bytes_of(self.other))
        elements = torch.Size(self.shape).numel()
        return found and Distance(self.count, elements, found.max_ulps, sampled=self.count > len(self.one))

    @property
    def is_as_small_as_rounding(self) -> bool:
        return self.is_near(self.one, self.other)

    def is_near(self, values: Tensor, others: Tensor) -> bool:
        if not self.one.is_floating_point():
            return torch.equal(values, others)
        tolerance = _ROUNDINGS[self.one.element_size()] * torch.finfo(self.one.dtype).eps * self.largest_value
        with unobserved():
            return torch.allclose(values.double(), others.double(), rtol=0, atol=tolerance, equal_nan=True)

    def values_in(self, outputs: list[Tensor]) -> Tensor:
        with unobserved():
            return _as_real(outputs[self.output]).cpu().reshape(self.shape or [1])[tuple(self.indices.T)]

    def describe(self) -> str:
        elements = f"element {self.index}" if self.count == 1 else f"{self.count:,} elements, first at {self.index}"
        return elements if self.bit is None else f"bit {self.bit} of {elements}"


def ask_the_cpu(call: Call, difference: Difference) -> list[bool] | None:
    """Say whether each of the two results is within rounding of the CPU's in fp64. None means that it cannot tell."""
    if call.is_random or sum(each.numel() for each in call.tensors) > _MAX_ELEMENTS_FOR_THE_CPU:
        return None
    args, kwargs = call.fresh_arguments()
    try:
        with unobserved():
            args, kwargs = map_tensors(_widened, args, kwargs)
            kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
            exact = difference.values_in(Call(call.operator, args, kwargs).run())
    except (RuntimeError, IndexError):
        # The operator has no kernel for the CPU or for fp64.
        return None
    return [difference.is_near(values, exact) for values in (difference.one, difference.other)]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _bits(tensor: Tensor) -> Any:
    return tensor.view(_INTEGERS[tensor.element_size()])
