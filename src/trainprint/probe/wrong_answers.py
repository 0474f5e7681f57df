"""Describes a wrong answer, and tells a fault from an algorithm that is inexact by design."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import torch
from numpy.typing import NDArray

from trainprint.probe.problem import Case, Integers, Problem

_INTEGER_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_EXAMINED = 1 << 20
_MAX_NAMED = 3
_MAX_PERIOD = 256
# So many sums do not all round in the same single bit by chance.
_SUMS_FOR_A_STUCK_BIT = 12
# An inexact algorithm is at work in every element, so it leaves more than a few of them wrong.
_ELEMENTS_FOR_AN_ALGORITHM = 8
_PLACES_FOR_A_PERIOD = 4


class Kind(StrEnum):
    COMES_AND_GOES = "comes and goes"
    FOLLOWS_POSITION = "follows a position"
    STEADY = "steady"
    """It is the same in each execution and wherever the same sum is computed, and no rounding would give it."""
    ROUNDING = "rounding"
    """It is of the size of rounding, but no algorithm that is known to be inexact explains it."""
    INEXACT = "inexact by design"


@dataclass(frozen=True)
class WrongAnswer:
    kind: Kind
    description: str
    count: int
    """Of the wrong elements."""
    index: list[int]
    """The first wrong element."""
    bit: int | None
    """It is None unless exactly one bit of that element is wrong."""


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGER_TYPES[tensor.itemsize])


def examine(case: Case, problem: Problem, flipped: torch.Tensor, *, was_right: bool, varies: bool) -> WrongAnswer:
    """`flipped` has the wrong bits of one execution set. The other two say how the other executions came out."""
    flipped = flipped.cpu()
    flat = flipped.reshape(-1).numpy()
    wrong = np.flatnonzero(flat)
    count, wrong = len(wrong), wrong[:_MAX_EXAMINED]
    places = np.unravel_index(wrong, flipped.shape)
    table, masks = problem.answer.table, flat[wrong]
    chosen = [*problem.answer.picks, *[None] * table.dim()][: table.dim()]
    in_table = [place if own is None else own.numpy()[place] for place, own in zip(places, chosen, strict=True)]
    cells = np.ravel_multi_index(in_table, table.shape)
    right = table.reshape(-1)[cells]
    found = (as_bits(right) ^ torch.from_numpy(masks)).view(table.dtype)

    bits = [bit for bit in range(8 * table.itemsize) if np.bitwise_or.reduce(masks) >> bit & 1]
    is_stuck_bit = len(bits) == 1 and len(np.unique(cells)) >= _SUMS_FOR_A_STUCK_BIT
    limits = np.broadcast_to(problem.rounding, table.shape).reshape(-1)[cells]
    is_rounding = not is_stuck_bit and bool(((found.double() - right.double()).abs().numpy() < limits).all())
    patterns = _describe_places(places, tuple(flipped.shape)) if count == len(wrong) > 1 else []
    if was_right:
        kind = Kind.COMES_AND_GOES
    elif is_rounding and case.inexact_by and count >= _ELEMENTS_FOR_AN_ALGORITHM and not patterns:
        # A transform mixes neighbouring elements, so copies of a sum may disagree. It was told to repeat, though.
        kind = Kind.ROUNDING if varies else Kind.INEXACT
    elif varies:
        kind = Kind.COMES_AND_GOES
    elif _copies_disagree(flipped, chosen):
        kind = Kind.FOLLOWS_POSITION
    else:
        kind = Kind.ROUNDING if is_rounding else Kind.STEADY

    indices = np.stack(places, 1)[:_MAX_NAMED].tolist()
    examples = "; ".join(f"{index} is {found[n].item()!r}, not {right[n].item()!r}" for n, index in enumerate(indices))
    sentences = [f"{count:,} of {flat.size:,} elements {'is' if count == 1 else 'are'} wrong: {examples}."]
    sentences.append(_describe_bits(bits, masks & as_bits(right).numpy(), masks))
    first = [bit for bit in bits if masks[0] >> bit & 1]
    return WrongAnswer(kind, " ".join(sentences + patterns), count, indices[0], first[0] if len(first) == 1 else None)


def _copies_disagree(flipped: torch.Tensor, chosen: list[torch.Tensor | None]) -> bool:
    """Say whether one and the same sum came out differently in two places."""
    for axis, own in enumerate(chosen):
        if own is not None:
            _, first, inverse = np.unique(own.numpy(), return_index=True, return_inverse=True)
            if not torch.equal(flipped, flipped.index_select(axis, torch.from_numpy(first[inverse]))):
                return True
    return False


def _describe_bits(bits: list[int], fell: Integers, masks: Integers) -> str:
    if len(bits) > 1:
        is_range = len(bits) > 2 and bits[-1] - bits[0] == len(bits) - 1
        return f"The wrong bits are {f'{bits[0]} to {bits[-1]}' if is_range else ', '.join(map(str, bits))}."
    if len(masks) > 1 and (not fell.any() or fell.all()):
        return f"Only bit {bits[0]} is wrong, and it reads {int(not fell.any())} in each."
    return f"Only bit {bits[0]} is wrong."


def _describe_places(places: tuple[NDArray[np.intp], ...], shape: tuple[int, ...]) -> list[str]:
    """Look along each axis for one index, a period or a narrow band, as a lane or a tile would leave."""
    names = ("row", "column") if len(shape) == 2 else [f"index of axis {axis}" for axis in range(len(shape))]
    found = []
    for name, place, length in zip(names, places, shape, strict=True):
        distinct = np.unique(place)
        period = int(np.gcd.reduce(np.diff(distinct))) if len(distinct) >= _PLACES_FOR_A_PERIOD else 1
        if len(distinct) == 1 < length:
            found.append(f"the {name} is {distinct[0]}")
        elif 1 < period <= _MAX_PERIOD:
            found.append(f"the {name} is {distinct[0] % period} modulo {period}")
        elif len(place) >= _PLACES_FOR_A_PERIOD and distinct[-1] - distinct[0] < length / 4:
            found.append(f"the {name} is from {distinct[0]} to {distinct[-1]}")
    return [f"In each of them, {' and '.join(found)}."] if found else []
