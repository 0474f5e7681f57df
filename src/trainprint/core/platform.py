"""A run's platform: everything that can change its bits and is not part of its workload."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from trainprint.core.plan import NUMERIC_VARIABLES

Changes = dict[str, list[Any]]
"""Maps each field that differs to its value before and its value after."""


class FieldKind(Enum):
    HARDWARE = auto()
    SOFTWARE = auto()
    DATA = auto()
    """What the user gives the training: data, weights, arguments and their own code."""


_SOFTWARE = (
    *("python", "libc", "torch", "transformers", "torchao", "package", "cpu_capability", "threads_in_use"),
    *("cuda", "cudnn", "cublas", "nccl", "driver", "xpu", "mps", "mtia", "precision_path"),
    *("mkldnn_enabled", "mkldnn_fp32_precision", "matmul_fp32_precision", "cudnn_fp32_precision", "cudnn_benchmark"),
    *("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", *NUMERIC_VARIABLES),
)
FIELD_KINDS = {
    **dict.fromkeys(("device_type", "device_model", "cpu_vendor", "other_ranks"), FieldKind.HARDWARE),
    **dict.fromkeys(_SOFTWARE, FieldKind.SOFTWARE),
    **dict.fromkeys(
        ("data", "declared_data", "checkpoint", "script", "module", "arguments", "optimizer"), FieldKind.DATA
    ),
}
"""Every field that is recorded. `module` and `package` stand for all of `module:NAME` and `package:NAME`."""


def field_kind(name: str) -> FieldKind | None:
    """Return None for a field of a later release, so that it is never taken for software."""
    return FIELD_KINDS.get(name.partition(":")[0])


class Platform(dict[str, Any]):
    """A mapping, since the fields depend on the device and on what the training imports."""

    def changes_to(self, other: Mapping[str, Any]) -> Changes:
        """A field that only one side has is no change, since releases record different fields."""
        return {name: [self[name], other[name]] for name in self if name in other and self[name] != other[name]}

    def has_hardware_of(self, other: Mapping[str, Any]) -> bool:
        return not any(field_kind(name) is FieldKind.HARDWARE for name in self.changes_to(other))
