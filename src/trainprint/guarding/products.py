"""Replays a matrix product with its rows and columns rolled by one, so that another unit computes each sum.

A unit that is wrong in the same way each time passes a plain replay. It does not pass this one.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainprint.core.verdict import Verdict
from trainprint.digests.logical_bytes import unobserved
from trainprint.guarding.calls import Call, Execution, bytes_spanned, require_room
from trainprint.guarding.confirmation import Mismatch, confirm, require_same_inputs
from trainprint.guarding.differences import Difference
from trainprint.recorder.reproducer import KeptOperator
from trainprint.recorder.tensor_copies import empty_with_layout, in_memory_order

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# A stuck bit is right in every second result, so one that touches few elements needs several tries.
_FEW_ELEMENTS, _TRIES_FOR_FEW = 16, 10
_ELEMENTS_FOR_THE_CPU = 64
_STEADY = "gives a sum that depends on its place in the result, in the same way each time."


def can_be_rolled(call: Call) -> bool:
    operands = call.args[-2:]
    is_plain = all(isinstance(each, Tensor) for each in call.args) and all(each.dtype in _DTYPES for each in operands)
    return is_plain and all(each.numel() for each in operands) and not any(map(_overlaps_itself, call.args))


class RolledProduct:
    def __init__(self, call: Call, outputs: list[Tensor]) -> None:
        require_room(call.device, bytes_spanned([*call.args, *outputs, *outputs]))
        # An operand may also be the `out` argument, which the training's execution has overwritten.
        self._plain, self._operands = call, call.fresh_arguments()[0]
        *bias, left, _ = self._operands
        batch = [0] if left.dim() == 3 else []
        self._dims = [*(list(range(each.dim())) for each in bias), [*batch, -2], [*batch, -1]]
        with unobserved():
            self.call = Call(call.operator, list(map(_rolled, self._operands, self._dims)), call.kwargs)
        self.call.keep_inputs()

    def rolled_back(self, outputs: list[Tensor]) -> Execution:
        with unobserved():
            return Execution.of([_rolled(each, list(range(each.dim())), back=True) for each in outputs])

    def run(self) -> Execution:
        return self.rolled_back(self.call.run())

    def examine(self, inputs: bytes | None, live: Execution, rolled: Execution) -> Mismatch | None:
        """Explain why the rolled result differs. Return None if the kernel's order of summation explains it."""
        if (plain := Execution.of(self._plain.run())).digests != live.digests:
            return confirm(self._plain, inputs, live, plain)
        require_same_inputs(self._plain, inputs)
        if (again := self.run()).digests != rolled.digests:
            with unobserved():
                one, other = (
                    [_rolled(each, list(range(each.dim()))) for each in own.outputs] for own in (rolled, again)
                )
            executions = Execution.of(one), Execution.of(other)
            return confirm(self.call, self.call.input_digests(), *executions, is_first_live=False)
        difference = Difference.between(live, rolled)
        if _is_beyond_any_order(self._operands, self._plain.kwargs, difference):
            return self._steady_fault(difference, "By the CPU's arithmetic, no order of summation explains that.")
        for seed in range(_TRIES_FOR_FEW if difference.count < _FEW_ELEMENTS else 1):
            if mismatch := self._try_single_terms(seed):
                return mismatch
        return None

    def _try_single_terms(self, seed: int) -> Mismatch | None:
        """Try the same shapes with one term in each sum. Then every order of summation gives the same bits."""
        with unobserved():
            kwargs = {name: value for name, value in self._plain.kwargs.items() if name == "out"}
            call = Call(self._plain.operator, _single_term_operands(self._plain, seed), kwargs)
        call.keep_inputs()
        plain = Execution.of(call.run())
        product = RolledProduct(call, plain.outputs)
        if (rolled := product.run()).digests == plain.digests:
            return None
        why = "It does so on test inputs too, whose sums have one term and no order."
        return product._steady_fault(Difference.between(plain, rolled), why)

    def _steady_fault(self, difference: Difference, why: str) -> Mismatch:
        words = f"{_STEADY} Rolling its rows and columns changes {difference.describe()}. {why}"
        return Mismatch.of(Verdict.CORRUPT, words, difference, partial(_save, self._plain, self._dims))


def _save(call: Call, dims: list[list[int]], folder: Path) -> None:
    require_room(call.device, 2 * bytes_spanned(call.tensors))
    KeptOperator(call.operator, *call.fresh_arguments()).save_rolled(folder, dims)


def _rolled(tensor: Tensor, dims: list[int], *, back: bool = False) -> Tensor:
    """`Tensor.roll` would change the strides, and copy once for each dimension."""
    copy, dims = empty_with_layout(tensor), [dim for dim in dims if tensor.size(dim) > 1]
    for wraps in itertools.product((False, True), repeat=len(dims)):
        source, target = tensor, copy
        for dim, is_wrapped in zip(dims, wraps, strict=True):
            size = tensor.size(dim)
            start, end, length = (size - 1, 0, 1) if is_wrapped else (0, 1, size - 1)
            start, end = (end, start) if back else (start, end)
            source, target = source.narrow(dim, start, length), target.narrow(dim, end, length)
        target.copy_(source)
    return copy


def _overlaps_itself(tensor: Tensor) -> bool:
    with unobserved():
        view = in_memory_order(tensor)
    steps = [(size, stride) for size, stride in zip(view.shape, view.stride(), strict=True) if size > 1]
    return any(outer < size * inner for (_, outer), (size, inner) in itertools.pairwise([*steps, (1, 1)]))


def _single_term_operands(call: Call, seed: int) -> list[Tensor]:
    *bias, left, right = (empty_with_layout(each).zero_() for each in call.args)
    generator = torch.Generator(call.device).manual_seed(seed)
    terms = left.new_empty((*left.shape[:-1], 1)).uniform_(0.5, 8, generator=generator)
    places = torch.randint(left.size(-1), terms.shape, generator=generator, device=call.device)
    # A zero could take its sign from the order.
    right.normal_(generator=generator).masked_fill_(right.abs() < 0.01, 1)
    return [*bias, left.scatter_(-1, places, terms), right]


def _is_beyond_any_order(operands: Sequence[Tensor], scales: dict[str, Any], difference: Difference) -> bool:
    """Compare some of the differences with the proven bound on the error of a sum, whatever its order."""
    *bias, left, right = operands
    with unobserved():
        gaps = (difference.one.double() - difference.other.double()).abs().nan_to_num(torch.inf, torch.inf)
        for position in gaps.argsort(descending=True)[:_ELEMENTS_FOR_THE_CPU].tolist():
            *batch, row, column = index = difference.indices[position].tolist()
            terms = left[(*batch, row)].cpu().double() * right[(*batch, slice(None), column)].cpu().double()
            size = abs(scales.get("alpha", 1)) * float(terms.abs().sum())
            size += sum(
                abs(scales.get("beta", 1) * float(each.expand(difference.shape)[tuple(index)])) for each in bias
            )
            # Partial sums may be rounded to the operands' format, and fp32 may really be tf32 or bf16.
            limits = torch.finfo(left.dtype)
            roundings = 8 * torch.finfo(torch.bfloat16).eps + 2 * len(terms) * torch.finfo(torch.float32).eps
            if size < limits.max / 2 and gaps[position] > roundings * size + len(terms) * limits.tiny:
                return True
    return False
