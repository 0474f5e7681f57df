"""Plants a fault in one of torch's own kernels, beneath any dispatch mode, as bad hardware would."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

Fault = Callable[[torch.Tensor], object]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@contextmanager
def planted(operator: str, fault: Fault, device: str = "cpu") -> Iterator[None]:
    """Pass each first output of an operator, such as `mm` or `bernoulli_.float`, through `fault`."""
    key = device.upper()
    kernel = torch.library.get_kernel(f"aten::{operator}", key)

    def faulty(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = kernel.call_boxed(keys, *args, **kwargs)
        output = result if isinstance(result, torch.Tensor) else next(each for each in result if each is not None)
        fault(output.detach())
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(operator, faulty, key, with_keyset=True)
        yield


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data.view(_INTEGERS[tensor.element_size()])


def _mask(tensor: torch.Tensor, bit: int) -> int:
    return -(1 << bit) if bit == 8 * tensor.element_size() - 1 else 1 << bit


def flip(tensor: torch.Tensor, bit: int, place: int = 7) -> None:
    index = torch.unravel_index(torch.tensor(place % tensor.numel()), tensor.shape) if tensor.dim() else ()
    bits(tensor)[tuple(map(int, index))] ^= _mask(tensor, bit)


class Once:
    """Flips one bit at a chosen call after `arm`."""

    def __init__(self, bit: int, place: int = 7) -> None:
        self._bit, self._place, self._calls_left, self.strikes = bit, place, -1, 0

    def arm(self, calls_to_pass: int = 0) -> None:
        self._calls_left = calls_to_pass

    def __call__(self, output: torch.Tensor) -> None:
        if self._calls_left == 0:
            self.strikes += 1
            flip(output, self._bit, self._place)
        self._calls_left -= 1


class NowAndThen:
    """Flips one bit of a random element, in a share of all calls."""

    def __init__(self, bit: int, share: float, seed: int = 0) -> None:
        self._bit, self._share, self._random, self.strikes = bit, share, random.Random(seed), 0

    def __call__(self, output: torch.Tensor) -> None:
        if self._random.random() < self._share:
            self.strikes += 1
            flip(output, self._bit, self._random.randrange(output.numel()))


class Stuck:
    """Holds one bit at 1 in some places of every result: each 32nd row, each 16th column, or one element."""

    PLACES: ClassVar = {
        "rows": (slice(3, None, 32), slice(None)),
        "columns": (slice(None), slice(5, None, 16)),
        "element": (slice(3, 4), slice(5, 6)),
    }

    def __init__(self, bit: int, places: str) -> None:
        self._bit, self._places, self.strikes = bit, self.PLACES[places], 0

    def __call__(self, output: torch.Tensor) -> None:
        self.strikes += 1
        bits(output)[(..., *self._places)] |= _mask(output, self._bit)
