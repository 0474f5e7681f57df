"""Saves and loads checkpoints from which a training resumes bit for bit.

A checkpoint is a `torch.save` file followed by its SHA-256. It is only ever loaded with `weights_only`.
"""

import hashlib
import os
import pickle
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from trainprint.core.errors import StoreError, UsageError
from trainprint.core.files import atomic_write

FORMAT = 1
_ONE_RANK = {"ranks": 1}
_CHECKSUM_MARK = b"trainprint-sha256:"
_TRAILER_BYTES = len(_CHECKSUM_MARK) + 64


def save_checkpoint(
    path: Path,
    *,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    step: int,
    extra: dict[str, Any],
    engine: dict[str, Any] | None = None,
    ranks: Sequence[dict[str, Any]] = (),
) -> None:
    """Write a checkpoint. `extra` holds tensors and plain values; `ranks`, the `rank_state` of each of several."""
    state = {
        "format": FORMAT,
        "step": step,
        "extra": extra,
        "engine": engine,
        "ranks": list(ranks),
        **model_and_optimizer(model, optimizer),
        "scaler": scaler.state_dict(),
        "generators": _generator_states(_device_of(model)),
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft, draft.open("w+b") as file:
            torch.save(state, file)
            file.write(_trailer(file, file.tell()))
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:
        raise StoreError(f"Cannot write the checkpoint {path}: {error}") from error


def model_and_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    kind = type(optimizer).__name__
    return {"model": model.state_dict(), "optimizer_class": kind, "optimizer": optimizer.state_dict()}


def rank_state(device: torch.device, extra: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return one rank's state. A model, optimizer or buffers in `own` replace the shared; the rest joins `extra`."""
    shared: dict[str, Any] = {
        name: own.pop(name) for name in ("model", "optimizer_class", "optimizer", "buffers") if name in own
    }
    state: dict[str, Any] = {**shared, "extra": extra | own, "generators": _generator_states(device)}
    on_host: dict[str, Any] = tree_map_only(torch.Tensor, torch.Tensor.cpu, state)
    return on_host


def resume(
    path: Path,
    *,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    engine: dict[str, Any] | None = None,
    rank: int = 0,
) -> tuple[int, dict[str, Any]]:
    """Restore the training, including its random generators, and return the saved `step` and `extra`."""
    state = _read(path)
    if state.get("engine") != engine:
        there, here = (
            ", ".join(f"{name}={value}" for name, value in side.items() if value is not None)
            for side in (state.get("engine") or _ONE_RANK, engine or _ONE_RANK)
        )
        raise UsageError(
            f"The checkpoint {path} was saved with {there}, not {here}. init_from loads its weights alone."
        )
    if engine:
        state |= state["ranks"][rank]
        state["model"] |= {name: own for name, own in state.get("buffers", {}).items() if name in state["model"]}
    if state["optimizer_class"] != type(optimizer).__name__:
        raise UsageError(f"The checkpoint {path} is for {state['optimizer_class']}, not {type(optimizer).__name__}.")
    if bool(state["scaler"]) != scaler.is_enabled():
        raise UsageError(f"The checkpoint {path} was saved in another precision: only fp16 scales its loss.")
    _load_model(path, state["model"], model)
    try:
        optimizer.load_state_dict(state["optimizer"])
    except ValueError as error:
        raise UsageError(f"The checkpoint {path} does not fit this optimizer: {error}.") from error
    scaler.load_state_dict(state["scaler"])
    _restore_generators(state["generators"], _device_of(model))
    return state["step"], state["extra"]


def load_weights(path: Path, model: nn.Module) -> None:
    _load_model(path, _read(path)["model"], model)


def _trailer(file: BinaryIO, length: int) -> bytes:
    """Return the checksum trailer for the file's first `length` bytes, and leave the file positioned after them."""
    file.seek(0)
    digest = hashlib.sha256()
    while block := file.read(min(2**20, length - file.tell())):
        digest.update(block)
    return _CHECKSUM_MARK + digest.hexdigest().encode()


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            length = file.seek(max(0, path.stat().st_size - _TRAILER_BYTES))
            trailer = file.read(_TRAILER_BYTES)
            if not trailer.startswith(_CHECKSUM_MARK):
                raise UsageError(f"{path} is cut short, or is not a trainprint checkpoint: it has no checksum.")
            if trailer != _trailer(file, length):
                raise UsageError(f"The checkpoint {path} is damaged: it fails its checksum.")
            file.seek(0)
            state: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UsageError(f"Cannot read the checkpoint {path}: {error.strerror}.") from error
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise UsageError(f"The checkpoint {path} holds something other than tensors and plain values.") from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise UsageError(f"The checkpoint {path} is in a format that this version cannot read. Upgrade trainprint.")
    return state


def _load_model(path: Path, saved: dict[str, torch.Tensor], model: nn.Module) -> None:
    shapes = [{name: list(tensor.shape) for name, tensor in side.items()} for side in (saved, model.state_dict())]
    for name in shapes[1] | shapes[0]:
        there, here = (side.get(name, "absent") for side in shapes)
        if there != here:
            raise UsageError(f"The checkpoint {path} is of another model: {name} is {there} there, and {here} here.")
    model.load_state_dict(saved)


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def _generator_states(device: torch.device) -> dict[str, Any]:
    kind, key, *rest = np.random.get_state()
    states = {"python": random.getstate(), "numpy": (kind, np.asarray(key).tolist(), *rest)}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states | {"cpu": torch.get_rng_state()}


def _restore_generators(states: dict[str, Any], device: torch.device) -> None:
    if device.type not in states:
        raise UsageError(f"The checkpoint was not saved on a {device.type} device, so it cannot be resumed on one.")
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[device.type], device)
