"""The tensors inside whatever a model takes or returns."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

_MAX_DEPTH = 8


def tensors_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor inside `value` with its path, such as `[1][0]` or `[logits]`."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth < _MAX_DEPTH:
        for key, item in _items(value):
            yield from tensors_in(item, f"{path}[{key}]", depth + 1)


def named_arguments(model: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors that a model is called with, under the names that the trace gives them."""
    for key, value in (*enumerate(args), *kwargs.items()):
        for path, tensor in tensors_in(value):
            yield f"{model}:{key}{path}" if model else f"{key}{path}", tensor


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        # By name where the keys are plain, since a mapping built from a set has no stable order.
        plain = all(isinstance(key, str | int) for key in value)
        return sorted(value.items(), key=lambda item: str(item[0])) if plain else list(enumerate(value.values()))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(item.name, getattr(value, item.name, None)) for item in dataclasses.fields(value)]
    return []
