"""Sums up one rank's trace in a single pass, as its rows are written."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

_OTHER, _INPUT, _ACTIVATION, _GRADIENT, _WEIGHT = range(5)
_ROLES = {"input": _INPUT, "activation": _ACTIVATION, "gradient": _GRADIENT, "weight": _WEIGHT}
# The positions of two of a digest's four numbers: the plain sum of its words, and the sum with a key for each place.
_SUM, _KEYED = 0, 2
_ROWS_AT_ONCE = 1 << 12
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Tally:
    """It keeps a few numbers for each tensor's name, and one for each step."""

    def __init__(self, keys: Sequence[Sequence[Any]]) -> None:
        """`keys` is the trace's growing list of kind, name, dtype and shape."""
        self._keys = keys
        self._roles = np.zeros(0, np.int8)
        self._is_seen, self._is_nonzero, self._has_moved = (np.zeros(0, bool) for _ in range(3))
        self._last, self._last_weights = np.zeros(0, np.uint64), np.zeros(0, np.uint64)
        self._steps, self._batches = array("q"), array("Q")

    def add(self, steps: np.ndarray, ids: np.ndarray, digests: np.ndarray) -> None:
        self._grow()
        numbers, roles = digests.view("<u8"), self._roles.take(ids)
        self._add_batches(steps, numbers, roles)
        if len(weights := np.flatnonzero(roles == _WEIGHT)):
            self._last_weights = numbers[weights[np.searchsorted(steps[weights], steps[weights[-1]]) :], _KEYED]
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            self._add_tensors(ids[start : start + _ROWS_AT_ONCE], numbers[start : start + _ROWS_AT_ONCE])

    def _add_tensors(self, ids: np.ndarray, numbers: np.ndarray) -> None:
        # Most tensors are settled within a few steps, and their later rows need no look.
        open_keys = np.where(self._roles == _WEIGHT, ~self._has_moved, ~self._is_seen)
        open_keys |= (self._roles == _GRADIENT) & ~self._is_nonzero
        rows = np.flatnonzero(open_keys.take(ids))
        keys, values = ids[rows], numbers[rows, _KEYED]
        before, was_seen = self._last.copy(), self._is_seen.copy()
        self._last[keys], self._is_seen[keys] = values, True
        self._has_moved |= was_seen & (before != self._last)
        self._has_moved[keys[values != self._last[keys]]] = True
        self._is_nonzero[keys[numbers[rows, _SUM] != 0]] = True

    def batches(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps that had a batch, and a checksum of all the inputs of each."""
        return np.frombuffer(self._steps, np.int64), np.frombuffer(self._batches, np.uint64)

    def inputs(self) -> list[str]:
        return self._names(self._roles == _INPUT)

    def called_modules(self) -> set[str]:
        return set(self._names(self._roles == _ACTIVATION))

    def weights(self) -> set[str]:
        return set(self._names(self._roles == _WEIGHT))

    def moved_weights(self) -> set[str]:
        return set(self._names((self._roles == _WEIGHT) & self._has_moved))

    def gradients(self) -> set[str]:
        return set(self._names(self._roles == _GRADIENT))

    def nonzero_gradients(self) -> set[str]:
        return set(self._names((self._roles == _GRADIENT) & self._is_nonzero))

    def last_weights(self) -> bytes:
        """Return bytes that are equal for two ranks that end with the same weights."""
        return self._last_weights.tobytes()

    def _names(self, chosen: np.ndarray) -> list[str]:
        """A tensor without elements, such as the output of an expert that got no token, is left out."""
        keys = (self._keys[key] for key in np.flatnonzero(chosen & self._is_seen).tolist())
        return list(dict.fromkeys(name for _, name, _, shape in keys if 0 not in shape))

    def _grow(self) -> None:
        if new := self._keys[len(self._roles) :]:
            self._roles = np.append(self._roles, np.array([_ROLES.get(key[0], _OTHER) for key in new], np.int8))
            self._is_seen, self._is_nonzero, self._has_moved, self._last = (
                np.append(each, np.zeros(len(new), each.dtype))
                for each in (self._is_seen, self._is_nonzero, self._has_moved, self._last)
            )

    def _add_batches(self, steps: np.ndarray, numbers: np.ndarray, roles: np.ndarray) -> None:
        """Only an input that a gradient follows in its step was trained on. An evaluation's come after those."""
        inputs, gradients = np.flatnonzero(roles == _INPUT), np.flatnonzero(roles == _GRADIENT)
        if len(gradients):
            inputs = inputs[inputs < gradients[-1]]
            inputs = inputs[steps[gradients[np.searchsorted(gradients, inputs)]] == steps[inputs]]
        if len(gradients) and len(inputs):
            mixed, starts = numbers[inputs, _KEYED] * _MIXER, np.flatnonzero(np.diff(steps[inputs], prepend=-1))
            self._steps.frombytes(steps[inputs[starts]].tobytes())
            self._batches.frombytes(np.add.reduceat(mixed ^ (mixed >> np.uint64(29)), starts).tobytes())
