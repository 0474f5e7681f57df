"""Which operators may be run again, and which of those are known to give the same bits each time."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from trainprint.recorder.operator_roles import WORKSPACE_ARGUMENTS

RACY = "their order of work may vary by design"
CUSTOM = "a custom operator may have effects that must not happen twice"
STATEFUL = "they keep hidden state"

# Parts of names. These write to places that an index chooses, with atomics or from several threads.
_RACY = (
    *("index_put", "index_add", "index_copy", "index_reduce", "scatter", "put", "max_unpool", "segment_reduce"),
    *("histc", "histogram", "bincount", "linalg_lstsq"),
)
_RACY_ON_ACCELERATORS = (
    *("attention_backward", "convolution_backward", "embedding_dense_backward", "embedding_bag", "grid_sampler"),
    *("pool2d_backward", "pool3d_backward", "pool3d_with_indices_backward", "upsample", "pad1d_backward"),
    *("pad2d_backward", "pad3d_backward", "ctc_loss", "nll_loss2d", "cumsum", "cumprod", "median", "kthvalue", "mode"),
)
_FIXED_ORDER = (
    *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_scaled_mm", "convolution", "embedding", "index_select"),
    *("_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"),
    *("sum", "mean", "amax", "linalg_vector_norm", "gather", "index", "cat", "stack", "copy", "_to_copy", "clone"),
    *("native_dropout", "native_dropout_backward", "nll_loss_backward", "slice_backward", "select_backward"),
    *("_fused_adam", "_fused_adamw", "_fused_sgd"),
)
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


@dataclass(frozen=True)
class Repeatability:
    name: str
    never_replayed: str | None
    """Why not, if so."""
    is_racy: bool
    is_racy_on_accelerators: bool
    has_fixed_order: bool
    """Its kernels add in one order and fill all their outputs, so that even its lowest bit is evidence."""
    is_product: bool

    def why_not(self, device: torch.device) -> str | None:
        """Return why the operator is not replayed on this device, or None if it is."""
        may_race = self.is_racy or (self.is_racy_on_accelerators and device.type != "cpu")
        return self.never_replayed or (RACY if may_race and not _is_determinism_enforced() else None)


@functools.cache
def repeatability_of(operator: Any) -> Repeatability:
    name = operator._schema.name.partition("::")[2].removesuffix("_")
    has_workspace = any(each.name in WORKSPACE_ARGUMENTS for each in operator._schema.arguments)
    is_racy = name.endswith(("_put", "_put_impl")) or name.lstrip("_").removeprefix("unsafe_").startswith(_RACY)
    is_elementwise = torch.Tag.pointwise in operator.tags or name.startswith("_foreach_")
    return Repeatability(
        name=str(operator),
        never_replayed=CUSTOM if operator.namespace != "aten" else STATEFUL if has_workspace else None,
        is_racy=is_racy or torch.Tag.nondeterministic_bitwise in operator.tags,
        is_racy_on_accelerators=any(part in name for part in _RACY_ON_ACCELERATORS),
        has_fixed_order=is_elementwise or name in _FIXED_ORDER,
        is_product=name in _PRODUCTS,
    )


def _is_determinism_enforced() -> bool:
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
