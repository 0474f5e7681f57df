"""Damages a training from outside, as hardware would. It knows nothing of what is recorded, and tells nobody."""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainprint.recorder.operator_roles import roles_of
from trainprint.selftest.faults import INTEGER_BITS, Fault

OPERATOR_SITES = ("forward", "backward")
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_TILE, _STRIDE = 4, 32


class Injector:
    def __init__(self, fault: Fault, operators: int = 1) -> None:
        """`operators` is how many there are to choose from, in one pass of the fault's site."""
        self.fault = fault
        self.changed_bits = False
        self.operators_seen: dict[str, int] = {}
        self.strikes_early = fault.seed >> 31 == 1
        """Weights and optimizer state are hit as the step begins, and not once they are updated."""
        self._operator = fault.seed % operators

    def write(self, site: str, step: int, tensors: Sequence[torch.Tensor]) -> None:
        if site == self.fault.site and step in self.fault.steps and tensors:
            self.strike(tensors[self.fault.seed % len(tensors)])

    def watching(self, site: str, step: int) -> AbstractContextManager[Any]:
        """Return the context in which to run a forward or a backward pass."""
        if self.fault.site not in OPERATOR_SITES:
            return nullcontext()
        return _Operators(self, site, self._operator if site == self.fault.site and step in self.fault.steps else -1)

    def strike(self, tensor: torch.Tensor) -> None:
        # Through `data`, so that autograd does not notice.
        values = tensor.data.cpu().contiguous().reshape(-1)
        before = values.view(_INTEGERS[values.element_size()]).numpy().view(f"u{values.element_size()}")
        width = values.element_size() * 8 if values.is_floating_point() else INTEGER_BITS
        rng = random.Random(self.fault.seed)
        after = damaged(before.reshape(-1, tensor.shape[-1] if tensor.dim() else 1), self.fault, width, rng).ravel()
        if self.fault.timing == "value_range":
            sizes, least = values.double().abs().numpy(), 2.0 ** rng.randrange(-16, 0)
            after = np.where((sizes >= least) & (sizes < least * 256), after, before)
        if (after != before).any():
            self.changed_bits = True
            tensor.data.copy_(torch.from_numpy(after.view(np.uint8)).view(tensor.dtype).reshape(tensor.shape))


def damaged(rows: np.ndarray, fault: Fault, width: int, rng: random.Random) -> np.ndarray:
    """Return a damaged copy of `rows`, which holds each element's bits as an unsigned number."""
    rows = rows.copy()
    flat, word = rows.reshape(-1), rows.dtype.type
    mask = word(1 << fault.bit % width)
    two = rng.sample(range(flat.size), min(2, flat.size))
    row, column = divmod(two[0], rows.shape[1])
    match fault.pattern:
        case "bit":
            flat[two[0]] ^= mask
        case "bits":
            flat[two[0]] ^= word(sum(1 << bit for bit in rng.sample(range(width), rng.randint(2, 4))))
        case "stuck":
            flat[:] = flat | mask if rng.random() < 0.5 else flat & ~mask
        case "tile":
            rows[row : row + _TILE, column : column + _TILE] = 0
        case "stride":
            flat[two[0] % _STRIDE :: _STRIDE] ^= mask
        case "pair":
            flat[two] ^= mask
        case "swap_elements":
            flat[two] = flat[two[::-1]]
        case "swap_rows":
            pair = rng.sample(range(len(rows)), min(2, len(rows)))
            rows[pair] = rows[pair[::-1]]
        case "nan":
            # All ones is a NaN in every floating format.
            flat[two[0]] = (1 << width) - 1
    return rows


class _Operators(TorchDispatchMode):
    """Counts the operators that compute floating-point numbers, and damages the output of one."""

    def __init__(self, injector: Injector, site: str, target: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._injector, self._site, self._target, self._seen = injector, site, target, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and guarding against it costs more than these operators do."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (roles := roles_of(func)).skipped:
            outputs = [
                each
                for each in roles.written(args, kwargs or {}, result)
                if isinstance(each, torch.Tensor) and each.is_floating_point() and each.numel()
            ]
            if outputs and self._seen == self._target:
                self._injector.strike(outputs[self._injector.fault.seed // 1024 % len(outputs)])
            self._seen += bool(outputs)
            self._injector.operators_seen[self._site] = self._seen
        return result
