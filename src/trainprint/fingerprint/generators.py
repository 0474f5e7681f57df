"""The states of the global random generators."""

import hashlib
import random
import sys

import torch

from trainprint.fingerprint.logical_bytes import unobserved


def generator_digests(device: torch.device) -> dict[str, str]:
    with unobserved():
        digests = {"torch": _hex(torch.get_rng_state().numpy().tobytes())}
        if device.type not in ("cpu", "meta"):
            digests[f"torch.{device.type}"] = _hex(
                torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
            )
    digests["python"] = f"{hash(random.getstate()[1]) % 2**64:016x}"
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)["state"]
        digests["numpy"] = _hex(
            state["key"].tobytes() + b"%d" % state["pos"] if "pos" in state else repr(state).encode()
        )
    return digests


def _hex(state: bytes) -> str:
    return hashlib.sha256(state).hexdigest()[:16]
