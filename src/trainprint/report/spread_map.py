"""Steps by layers: where a difference began, and how it spread."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from trainprint.comparison.alignment import step_pairs
from trainprint.comparison.trace import Trace
from trainprint.core.places import WHOLE_MODEL

_STEPS_BEFORE, _MAX_STEPS, _MAX_LAYERS = 4, 60, 110
# Each kind's panel, and how many parts at the end of a tensor's name are not its layer's.
_PANELS = {
    "input": ("forward pass", 0),
    "activation": ("forward pass", 0),
    "loss": ("forward pass", 0),
    "local_gradient": ("local gradients", 1),
    "gradient": ("gradients", 1),
    "weight": ("weights", 1),
    "buffer": ("weights", 1),
    "optimizer": ("optimizer state", 2),
}


@dataclass(frozen=True)
class SpreadMap:
    steps: list[int]
    layers: list[str]
    panels: dict[str, np.ndarray]
    """Layers by steps: the share of the tensors that differ, NaN where there are none."""
    origin: tuple[str, int, int]
    """Panel, row and column."""


def spread_map(expected: Trace, actual: Trace, step: int, rank: int) -> SpreadMap | None:
    """Map the steps around the first difference, on the rank where it began."""
    pairs = (
        pair for pair in step_pairs(expected, actual, rank) if pair.step >= min(step, max(1, step - _STEPS_BEFORE))
    )
    steps, cells = [], []
    for column, pair in enumerate(itertools.islice(pairs, _MAX_STEPS)):
        steps.append(pair.step)
        for kind, name, differs in zip(pair.labels("kind"), pair.labels("tensor"), pair.differs, strict=True):
            cells.append((_PANELS[kind][0], _layer(kind, name), column, bool(differs)))
    if not any(differs for *_, differs in cells):
        return None
    # In the order of the forward pass, with deep names cut until they fit.
    ordered = list(
        dict.fromkeys(layer for panel, layer, *_ in sorted(cells, key=lambda cell: cell[0] != "forward pass"))
    )
    depth = max(map(len, ordered))
    while depth > 1 and len({layer[:depth] for layer in ordered}) > _MAX_LAYERS:
        depth -= 1
    names = list(dict.fromkeys(layer[:depth] for layer in ordered))
    rows = {name: min(row, _MAX_LAYERS - 1) for row, name in enumerate(names)}
    layers = [".".join(name) for name in names[:_MAX_LAYERS]]
    if len(names) > _MAX_LAYERS:
        layers[-1] = "(all others)"
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, len(layers), len(steps))))
    for panel, layer, column, differs in cells:
        counts[panel][:, rows[layer[:depth]], column] += (differs, 1)
    panel, layer, column, _ = next(cell for cell in cells if cell[3])
    titles = [title for title in dict.fromkeys(title for title, _ in _PANELS.values()) if title in counts]
    with np.errstate(invalid="ignore"):
        shares = {title: counts[title][0] / counts[title][1] for title in titles}
    return SpreadMap(steps, layers, shares, (panel, rows[layer[:depth]], column))


def _layer(kind: str, name: str) -> tuple[str, ...]:
    if kind in ("input", "loss"):
        return ("(labels)" if name == "target" else f"({kind})",)
    parts = name.partition("[")[0].split(".")
    return tuple(parts[: len(parts) - _PANELS[kind][1]]) or (WHOLE_MODEL,)
