"""Collectives over the default process group. All ranks draw from one seed, so each knows what the others send."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from trainprint.probe.problem import BF16, FP16, FP32, Case, Format, Problem, Tiled, floats, picks, signs, thinned

LINKS = "all-to-all"
"""The variant in which each part of the result has crossed one link, from the rank that its first index names."""
_EXECUTIONS = 6
_ROW = 1025
_TABLE_ROWS = 4
# The number is prime, so that neighbouring links never carry the same message.
_MESSAGES = 61


def all_to_all(sent: torch.Tensor) -> torch.Tensor:
    dist.all_to_all_single(received := torch.empty_like(sent), sent)
    return received


def all_gather(sent: torch.Tensor) -> torch.Tensor:
    received = sent.new_empty(dist.get_world_size(), *sent.shape[1:])
    dist.all_gather(list(received.split(1)), sent)
    return received


def all_reduce(terms: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(total := terms.clone())
    return total


def reduce_scatter(terms: torch.Tensor) -> torch.Tensor:
    parts = list(terms.chunk(dist.get_world_size()))
    dist.reduce_scatter(total := torch.empty_like(parts[0]), parts)
    return total


def _draw_messages(variant: str, rank: int, ranks: int, rows: int, random: np.random.Generator) -> Problem:
    table = torch.from_numpy(random.integers(-(2**63), 2**63, (_MESSAGES, _TABLE_ROWS, _ROW)))
    of_rows, everyone = picks(random, _TABLE_ROWS, rows), torch.arange(ranks)
    if variant == LINKS:
        operator, sent, received = all_to_all, 8 * rank + everyone, 8 * everyone + rank
    else:
        operator, sent, received = all_gather, torch.tensor([rank]), everyone
    operand, answer = (Tiled(table, (messages % _MESSAGES, of_rows)) for messages in (sent, received))
    return Problem(operator, (operand,), answer)


def _draw_sum(each: Format, variant: str, rank: int, ranks: int, rows: int, random: np.random.Generator) -> Problem:
    """Partial sums travel in the format itself, so all the ranks' terms together must fit it."""
    room = 2**each.bits - 1
    largest = max(1, room // ranks)
    terms = thinned(random, random.integers(largest // 2, largest + 1, (_TABLE_ROWS * _ROW, ranks)), room)
    terms = (terms * signs(random, (len(terms), 1))).reshape(_TABLE_ROWS, _ROW, ranks)
    of_rows = picks(random, _TABLE_ROWS, rows * ranks)
    operator, own_rows = (
        (all_reduce, of_rows) if variant == "all-reduce" else (reduce_scatter, of_rows.chunk(ranks)[rank])
    )
    operand = Tiled(floats(terms[..., rank], each.dtype), (of_rows,))
    return Problem(operator, (operand,), Tiled(floats(terms.sum(-1), each.dtype), (own_rows,)))


def collective_cases(device: torch.device, rank: int, ranks: int) -> Iterator[Case]:
    rows = max(_TABLE_ROWS, (256 if device.type == "cpu" else 8192) // ranks)
    for variant in (LINKS, "all-gather"):
        draw = partial(_draw_messages, variant, rank, ranks, rows)
        yield Case("collective", "int64", variant, draw, executions=_EXECUTIONS)
    for each, variant in [(FP32, "all-reduce"), (BF16, "all-reduce"), (FP16, "all-reduce"), (FP32, "reduce-scatter")]:
        draw = partial(_draw_sum, each, variant, rank, ranks, rows)
        yield Case("collective", each.name, variant, draw, each.bits, executions=_EXECUTIONS)
