"""The states of the global random generators."""

import ctypes
import random
import sys
import zlib
from typing import Any

import torch

from trainprint.digests.logical_bytes import unobserved

_TWISTER_BYTES = 4 * 624 + 4


def generator_digests(device: torch.device) -> dict[str, str]:
    """Return a short checksum of each generator's state. These explain a difference, and never decide one."""
    with unobserved():
        digests = {"torch": _short(torch.get_rng_state().numpy())}
        if device.type not in ("cpu", "meta"):
            digests[f"torch.{device.type}"] = _short(torch.get_device_module(device).get_rng_state(device).numpy())
    digests["python"] = f"{hash(random.getstate()[1]) % 2**32:08x}"
    if numpy_random := sys.modules.get("numpy.random"):
        generator = numpy_random.get_bit_generator()
        if type(generator) is numpy_random.MT19937:
            # Its words and its position. `state` copies them one by one, which takes sixty times as long.
            digests["numpy"] = _short(ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES))
        else:
            digests["numpy"] = _short(repr(generator.state).encode())
    return digests


def _short(state: Any) -> str:
    return f"{zlib.crc32(state):08x}"
