"""NCCL's settings that decide the order of a reduction, and so its bits."""

import os
from collections.abc import Mapping

STRICT_DEFAULTS = {"NCCL_ALGO": "Ring", "NCCL_NVLS_ENABLE": "0"}
"""A ring adds in a fixed order. NVSwitch's own reduction, NVLS, may not repeat."""
ORDER_VARIABLES = (
    *("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS", "NCCL_MAX_CTAS", "NCCL_NTHREADS", "NCCL_BUFFSIZE"),
    *("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "NCCL_CROSS_NIC"),
    *("NCCL_COLLNET_ENABLE", "NCCL_TUNER_PLUGIN", "NCCL_TOPO_FILE", "NCCL_GRAPH_FILE"),
)
"""These shape the rings, or cut the data into other pieces. They are in the platform where NCCL is in use."""
_IMPOSED = "TRAINPRINT_NCCL_DEFAULTS"


def strict_variables(given: Mapping[str, str | None]) -> dict[str, str]:
    """Return the defaults that the user has left open, and a variable that lists them."""
    missing = {name: value for name, value in STRICT_DEFAULTS.items() if given.get(name) is None}
    return missing | {_IMPOSED: " ".join(missing)} if missing else {}


def imposed_defaults() -> list[str]:
    """Name the variables that hold trainprint's default. Where NCCL is not in use, they change nothing."""
    return [name for name in os.environ.get(_IMPOSED, "").split() if os.environ.get(name) == STRICT_DEFAULTS.get(name)]
