"""A run's platform: everything that can change its bits and is not part of its workload."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from trainprint.core.nccl import ORDER_VARIABLES
from trainprint.core.plan import NUMERIC_VARIABLES

Changes = dict[str, list[Any]]
"""Maps each field that differs to its value before and its value after."""

INSTALLED = "installed"
"""The names of all installed packages, imported or not, separated by spaces."""
UNFINISHED = "unfinished"
"""It is set for a run that broke off, and so may not have reached its late imports and files."""
UNLIKE_FIRST_RELEASE = "unlike_first_release"
"""The fields that the first release would have recorded otherwise for this run, since it counted libraries' caches."""


class FieldKind(Enum):
    HARDWARE = auto()
    SOFTWARE = auto()
    DATA = auto()
    """What the user gives the training: data, weights, arguments and their own code."""
    NOTE = auto()
    """It tells how to compare the other fields, and is never a change itself."""


_SOFTWARE = (
    *("python", "libc", "torch", "transformers", "torchao", "package", "cpu_capability", "threads_in_use"),
    *("cuda", "cudnn", "cublas", "nccl", "driver", "xpu", "mps", "mtia", "precision_path"),
    *("mkldnn_enabled", "mkldnn_fp32_precision", "matmul_fp32_precision", "cudnn_fp32_precision", "cudnn_benchmark"),
    *("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation"),
    *("nccl_conf", *ORDER_VARIABLES, *NUMERIC_VARIABLES),
)
FIELD_KINDS = {
    **dict.fromkeys(("device_type", "device_model", "cpu_vendor"), FieldKind.HARDWARE),
    **dict.fromkeys(("other_ranks", "rank_layout", "ranks_per_host"), FieldKind.HARDWARE),
    **dict.fromkeys(_SOFTWARE, FieldKind.SOFTWARE),
    **dict.fromkeys(
        ("data", "declared_data", "checkpoint", "script", "module", "arguments", "optimizer"), FieldKind.DATA
    ),
    **dict.fromkeys((INSTALLED, UNFINISHED, UNLIKE_FIRST_RELEASE), FieldKind.NOTE),
}
"""Every field that is recorded. `module` and `package` stand for all of `module:NAME` and `package:NAME`."""


def field_kind(name: str) -> FieldKind | None:
    """Return None for a field of a later release, so that it is never taken for software."""
    return FIELD_KINDS.get(name.partition(":")[0])


class Platform(dict[str, Any]):
    """A mapping, since the fields depend on the device and on what the training imports."""

    def changes_to(self, other: Mapping[str, Any]) -> Changes:
        differing = (name for name in self | dict(other) if self.get(name) != other.get(name))
        return {name: [self.get(name), other.get(name)] for name in differing if _is_change(name, self, other)}

    def has_hardware_of(self, other: Mapping[str, Any]) -> bool:
        return not any(field_kind(name) is FieldKind.HARDWARE for name in self.changes_to(other))


def _is_change(name: str, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Say whether a field that differs makes two platforms. The order of the two does not matter."""
    if field_kind(name) is FieldKind.NOTE or _is_unlike_first_release(name, one, other):
        return False
    if name not in one:
        return _has_appeared(name, lacking=one, having=other)
    if name not in other:
        return _has_appeared(name, lacking=other, having=one)
    return name != "data" or not (one.get(UNFINISHED) or other.get(UNFINISHED))


def _has_appeared(name: str, *, lacking: Mapping[str, Any], having: Mapping[str, Any]) -> bool:
    """Only a module or a package can appear. Any other field is missing because releases record different ones."""
    family, _, imported = name.partition(":")
    if family == "module":
        return not lacking.get(UNFINISHED)
    if family != "package":
        return False
    if INSTALLED not in lacking:
        return not (lacking.get(UNFINISHED) or "package" in having.get(UNLIKE_FIRST_RELEASE, ()))
    # A cold cache and a warm one import different packages, so what counts is whether the package is installed.
    # Some packages carry others inside them, and those are on neither list.
    is_carried = INSTALLED in having and imported not in having[INSTALLED].split()
    return not is_carried and imported not in lacking[INSTALLED].split()


def _is_unlike_first_release(name: str, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    if (UNLIKE_FIRST_RELEASE in one) == (UNLIKE_FIRST_RELEASE in other):
        return False
    return name in one.get(UNLIKE_FIRST_RELEASE, other.get(UNLIKE_FIRST_RELEASE))
