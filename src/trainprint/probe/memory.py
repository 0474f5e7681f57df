"""Patterns that are written to the device's memory and read back, and copies to and from the device."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from trainprint.probe import operators
from trainprint.probe.problem import Case, Problem, Tiled, picks

# A row's length is odd, so that the pattern does not repeat at any power of two of the address.
_TABLE_SHAPE = (64, 1025)
_ROWS_IN_A_MEBIBYTE = 128


def pattern(name: str, mebibytes: int, random: np.random.Generator) -> Tiled:
    if name == "ones":
        table = np.full(_TABLE_SHAPE, -1)
    elif name == "walking bit":
        table = np.int64(1) << (np.add.outer(*map(np.arange, _TABLE_SHAPE)) % 64)
    else:
        table = random.integers(-(2**63), 2**63, _TABLE_SHAPE)
    return Tiled(torch.from_numpy(table), (picks(random, len(table), mebibytes * _ROWS_IN_A_MEBIBYTE),))


def _draw_write(name: str, mebibytes: int, random: np.random.Generator) -> Problem:
    written = pattern(name, mebibytes, random)
    return Problem(operators.write, (written,), written)


def _draw_copy(direction: str, host: str, random: np.random.Generator) -> Problem:
    sent = pattern("random", 16, random)
    if direction == "to":
        return Problem(operators.copy_to_device, (replace(sent, layout=host),), sent)
    return Problem(operators.copy_to_host, (sent,), replace(sent, layout="host"), {"pinned": host == "pinned"})


def memory_cases(device: torch.device) -> Iterator[Case]:
    """The comparison clears what it has read and reads it again, so each pattern also tests every bit at 0."""
    for name in ("random", "ones", "walking bit"):
        draw = partial(_draw_write, name, 8 if device.type == "cpu" else 256)
        yield Case("memory", "int64", name, draw, share=0.25, fills_memory=True)
    if device.type == "cpu":
        return
    for direction in ("to", "from"):
        for host, word in [("host", "pageable"), ("pinned", "pinned")]:
            variant = f"{direction} the device, {word}"
            yield Case("copy", "int64", variant, partial(_draw_copy, direction, host), share=0.25)
