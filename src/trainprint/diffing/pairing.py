"""Finds which weights of two trainings are the same thing, by their first values and whatever their names."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from trainprint.comparison.renaming import module_renamer
from trainprint.core.ladder import COLUMN_FREQUENCIES, PERIOD, ROW_FREQUENCIES
from trainprint.diffing.distance import last_bits, norm_of, relative_error, zeros_like
from trainprint.store.sketches import Key, Sketch, Sketches

# Among tensors that start alike, such as zero biases, one whose first gradient is this close is the counterpart.
_SAME_GRADIENT = 0.2
_MAX_PIECES_IN_ANY_ORDER = 4
_FREQUENCIES = {"rows": np.array(ROW_FREQUENCIES), "columns": np.array(COLUMN_FREQUENCIES)}


@dataclass(frozen=True)
class Tensor:
    """A weight or buffer of one side."""

    start: Key
    values: Sketch = field(compare=False)
    """As the training starts."""
    history: dict[tuple[int, str], Sketch] = field(compare=False)
    """Its gradients and updates, by step and kind."""

    @property
    def is_trained(self) -> bool:
        return any(kind == "gradient" for _, kind in self.history)

    @property
    def size(self) -> int:
        return self.values.rows * self.values.columns


@dataclass(frozen=True)
class Joined:
    """One side's tensors that, put next to each other, make up one tensor."""

    pieces: tuple[Tensor, ...]
    axis: Literal["rows", "columns"] = "rows"
    is_transposed: bool = False

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(piece.start.name for piece in self.pieces))

    def keys(self, step: int, kind: str) -> list[Key]:
        return [piece.start._replace(step=step, kind=kind) for piece in self.pieces]  # type: ignore[arg-type]

    def start_in(self, sketches: Sketches) -> Sketch:
        return self._join([sketches.rows.get(piece.start) for piece in self.pieces])

    def sketch_in(self, sketches: Sketches, step: int, kind: str) -> Sketch:
        """A gradient or an update that is absent counts as zero."""
        return self._join([sketches.rows.get(key) for key in self.keys(step, kind)])

    def at(self, moment: tuple[int, str] | None) -> Sketch:
        """Return the native sketch of a step and kind, or for None that of the first values."""
        return self._join([piece.history.get(moment) if moment else piece.values for piece in self.pieces])

    def _join(self, found: Sequence[Sketch | None]) -> Sketch:
        parts = [each or zeros_like(piece.values) for each, piece in zip(found, self.pieces, strict=True)]
        parts = [_transposed(each) for each in parts] if self.is_transposed else parts
        if len(parts) == 1:
            return parts[0]
        coefficients, offset = 0, 0
        for part in parts:
            angles = _FREQUENCIES[self.axis] * (offset % PERIOD) % PERIOD * (2 * math.pi / PERIOD)
            coefficients = coefficients + part.values.view(complex) * np.exp(1j * angles)
            offset += getattr(part, self.axis)
        norms = [part.norm for part in parts]
        return replace(
            parts[0],
            values=np.asarray(coefficients).view(float),
            rows=offset if self.axis == "rows" else parts[0].rows,
            columns=offset if self.axis == "columns" else parts[0].columns,
            norm=None if None in norms else math.hypot(*filter(None, norms)),
            total=sum(part.total for part in parts),
            weight_norm=math.hypot(*(part.weight_norm for part in parts)),
            is_finite=all(part.is_finite for part in parts),
            draws=max(part.draws for part in parts),
        )


Pair = tuple[Joined, Joined]


@dataclass
class Pairing:
    pairs: list[Pair] = field(default_factory=list)
    other_start: list[Pair] = field(default_factory=list)
    """These have one name and shape, and other first values."""
    unpaired: tuple[list[Tensor], list[Tensor]] = field(default_factory=lambda: ([], []))


def pair_tensors(one: Sketches, other: Sketches) -> Pairing:
    left, right = _tensors(one), _tensors(other)
    pairing = Pairing(unpaired=(left, right))
    _pair_singly(pairing, lambda pair: _has_one_name(pair) and _history_error(pair) < _SAME_GRADIENT, by_name=True)
    _pair_singly(pairing, lambda pair: _history_error(pair) < _SAME_GRADIENT)
    _pair_singly(pairing, _has_one_name, by_name=True)
    _pair_fused(pairing)
    _pair_singly(pairing, lambda pair: pair[0].pieces[0].is_trained == pair[1].pieces[0].is_trained)
    _pair_singly(pairing, lambda pair: True)
    _pair_replicas(pairing)
    by_name = {tensor.start.name: tensor for tensor in right}
    for tensor in list(left):
        if (twin := by_name.get(tensor.start.name)) in right and twin and _shape(twin.values) == _shape(tensor.values):
            pairing.other_start.append((Joined((tensor,)), Joined((twin,))))
            left.remove(tensor)
            right.remove(twin)
    order = {key: position for position, key in enumerate(other.rows)}
    pairing.pairs.sort(key=lambda pair: order[pair[1].pieces[0].start])
    return pairing


def _tensors(sketches: Sketches) -> list[Tensor]:
    """List a side's tensors in the model's order. Replicas that stay equal count once, and shards stand together."""
    histories: dict[tuple[str, int], dict[tuple[int, str], Sketch]] = defaultdict(dict)
    for key, sketch in sketches.rows.items():
        if key.kind in ("gradient", "update"):
            histories[key.name, key.rank][key.step, key.kind] = sketch
    by_name: dict[str, dict[bytes, Tensor]] = defaultdict(dict)
    for key, sketch in sketches.rows.items():
        if key.kind in ("weight", "buffer"):
            history = histories[key.name, key.rank]
            bits = b"".join(each.values.tobytes() for each in (sketch, *history.values()))
            # DDP gives every rank the first one's buffers before each step.
            by_name[key.name].setdefault(bits if key.kind == "weight" else b"", Tensor(key, sketch, history))
    return [tensor for ranks in by_name.values() for tensor in ranks.values()]


def _pair_singly(pairing: Pairing, accepts: Callable[[Pair], bool], *, by_name: bool = False) -> None:
    left, right = pairing.unpaired
    candidates: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in right:
        candidates[tensor.start.name if by_name else tensor.size].append(tensor)
    for tensor in list(left):
        free = candidates[tensor.start.name if by_name else tensor.size]
        options = (
            (Joined((tensor,)), Joined((other,), is_transposed=is_transposed))
            for other in free
            for is_transposed in (False, True)
        )
        if pair := next((each for each in options if _starts_alike(each) and accepts(each)), None):
            free.remove(pair[1].pieces[0])
            _take(pairing, pair)


def _pair_fused(pairing: Pairing) -> None:
    for side in (0, 1):
        for whole in sorted(pairing.unpaired[side], key=lambda tensor: -tensor.size):
            cuts = _ways_to_cut(whole, pairing.unpaired[1 - side])
            options = [(Joined((whole,)), cut) if side == 0 else (cut, Joined((whole,))) for cut in cuts]
            if options := list(filter(_starts_alike, options)):
                _take(pairing, min(options, key=lambda pair: min(_history_error(pair), _SAME_GRADIENT)))


def _ways_to_cut(whole: Tensor, others: list[Tensor]) -> Iterator[Joined]:
    """Yield each run of neighbouring tensors whose sizes and norms add up to those of the whole."""
    for axis, across, is_transposed in (
        ("rows", "columns", False),
        ("columns", "rows", False),
        ("rows", "rows", True),
        ("columns", "columns", True),
    ):
        width = whole.values.columns if axis == "rows" else whole.values.rows
        fitting = [
            other
            for other in others
            if getattr(other.values, across) == width
            and other.size < whole.size
            and other.start.kind == whole.start.kind
        ]
        for first in range(len(fitting)):
            sizes = itertools.accumulate(other.size for other in fitting[first:])
            count = sum(1 for _ in itertools.takewhile(lambda size: size <= whole.size, sizes))
            pieces = fitting[first : first + count]
            norm = math.hypot(*(norm_of(piece.values) for piece in pieces))
            if sum(piece.size for piece in pieces) == whole.size and math.isclose(
                norm, norm_of(whole.values), rel_tol=last_bits(whole.values, pieces[0].values)
            ):
                orders = itertools.permutations(pieces) if count <= _MAX_PIECES_IN_ANY_ORDER else [tuple(pieces)]
                yield from (Joined(order, axis, is_transposed) for order in orders)  # type: ignore[arg-type]


def _pair_replicas(pairing: Pairing) -> None:
    """A replica that parted from the first rank's is compared with the same counterpart."""
    for side in (0, 1):
        paired = {pair[side].name: pair for pair in pairing.pairs}
        for tensor in list(pairing.unpaired[side]):
            if known := paired.get(tensor.start.name):
                replica = replace(known[side], pieces=(tensor,))
                pair = (replica, known[1]) if side == 0 else (known[0], replica)
                if _starts_alike(pair):
                    pairing.pairs.append(pair)
                    pairing.unpaired[side].remove(tensor)


def _take(pairing: Pairing, pair: Pair) -> None:
    pairing.pairs.append(pair)
    for joined, free in zip(pair, pairing.unpaired, strict=True):
        for piece in joined.pieces:
            free.remove(piece)


def _has_one_name(pair: Pair) -> bool:
    return pair[0].name == pair[1].name


def _starts_alike(pair: Pair) -> bool:
    one, other = (joined.at(None) for joined in pair)
    # Masks are full of infinities, which no sketch can compare.
    if not (one.is_finite or other.is_finite):
        return _shape(one) == _shape(other) and _has_one_name(pair)
    return _shape(one) == _shape(other) and relative_error(one, other) <= last_bits(one, other)


def _history_error(pair: Pair) -> float:
    """Compare the first gradients that are not zero or, for a tensor that has none, the first updates."""
    histories = [joined.pieces[0].history for joined in pair]
    moments = [moment for each in histories for moment, sketch in each.items() if sketch.is_finite and norm_of(sketch)]
    if not moments:
        return 0.0
    moment = min(moments, key=lambda moment: (moment[1] != "gradient", moment[0]))
    return relative_error(*(joined.at(moment) for joined in pair))


def _shape(sketch: Sketch) -> tuple[int, int]:
    return sketch.rows, sketch.columns


def _transposed(sketch: Sketch) -> Sketch:
    values = sketch.values.view(complex)[::-1].copy().view(float)
    return replace(sketch, values=values, rows=sketch.columns, columns=sketch.rows)


def module_names(pairing: Pairing) -> Callable[[str], str]:
    """Return a function that gives the first side's name of a module of the second, going by their weights."""
    singles = [pair for pair in pairing.pairs if len(pair[0].pieces) == len(pair[1].pieces) == 1]
    return module_renamer((other.name, one.name) for one, other in singles if one.pieces[0].start.kind == "weight")
