"""Which of an operator's tensors it reads and which it writes, leaving out memory that holds no defined value."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

# Collectives finish later, on another thread, and the profiler's operators compute nothing.
_SKIPPED_NAMESPACES = ("c10d", "_c10d_functional", "profiler", "prim")
_ALLOCATORS = ("empty", "new_empty", "_efficientzerotensor", "resize", "set_", "record_stream", "_unsafe_view")
_OVERWRITERS = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")
# Workspaces, of which an operator fills only a part.
_WORKSPACE_OUTPUTS = {
    "mkldnn_rnn_layer": {3},
    "_ctc_loss": {1},
    "_cudnn_rnn": {3, 4},
    "cudnn_batch_norm": {3},
    "_cudnn_init_dropout_state": {0},
}
WORKSPACE_ARGUMENTS = ("workspace", "log_alpha", "reserve", "reserveSpace", "dropout_state")
# Fused attention hands its generator's state to its backward pass in these. Without dropout it never fills them.
_ATTENTION_STATE = ("rng_state", "unused", "philox_seed", "philox_offset", "debug_attn_mask")
# Their schemas do not say that they update the running statistics in place.
_BATCH_NORMS = (
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    *("batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
)
# These say where a result is kept, and a replay may get another device.
_PLACEMENT = ("device", "layout", "pin_memory", "non_blocking")


@dataclass(frozen=True)
class Roles:
    skipped: bool
    allocates: bool
    """It returns memory that holds no defined value."""
    random: bool
    names: tuple[str, ...]
    unread: frozenset[str]
    mutated: tuple[str, ...]
    undefined_outputs: frozenset[int]
    defaults: dict[str, Any]

    def settings(self, args: Any, kwargs: dict[str, Any]) -> dict[str, str]:
        """Return the scalars, flags and sizes as text, and say which of the optional tensors are given."""
        named = self.defaults | self.named(args, kwargs)
        return {name: _as_text(value) for name, value in named.items() if name not in _PLACEMENT}

    def read(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        return [value for name, value in self.named(args, kwargs).items() if name not in self.unread]

    def written(self, args: Any, kwargs: dict[str, Any], result: Any) -> list[Any]:
        """Return the operator's results, and then what it changes in place. A foreach operator has no result."""
        results = result if isinstance(result, tuple) else (result,)
        outputs = [value for position, value in enumerate(results) if position not in self.undefined_outputs]
        if self.mutated:
            named = self.named(args, kwargs)
            outputs += [named.get(name) for name in self.mutated if not any(named.get(name) is o for o in outputs)]
        return outputs

    def named(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs


@functools.cache
def roles_of(operator: Any) -> Roles:
    arguments = operator._schema.arguments
    name = operator._schema.name.partition("::")[2]
    random = torch.Tag.nondeterministic_seeded in operator.tags
    mutated = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    if name in _BATCH_NORMS:
        mutated += ["running_mean", "running_var"]
    overwritten = mutated if random or name in _OVERWRITERS else [each.name for each in arguments if each.is_out]
    templates = ["self"] if name.endswith("_like") or name.startswith("new_") else []
    moves_no_bits = operator.is_view or torch.Tag.inplace_view in operator.tags or name.startswith(_ALLOCATORS)
    unfilled = _ATTENTION_STATE if "attention" in name else ()
    undefined = [position for position, each in enumerate(operator._schema.returns) if each.name in unfilled]
    return Roles(
        skipped=moves_no_bits or operator.namespace in _SKIPPED_NAMESPACES,
        allocates=name.startswith(("empty", "new_empty")),
        random=random,
        names=tuple(each.name for each in arguments),
        unread=frozenset([*overwritten, *templates, *WORKSPACE_ARGUMENTS, *unfilled]),
        mutated=tuple(mutated),
        undefined_outputs=frozenset([*_WORKSPACE_OUTPUTS.get(name, ()), *undefined]),
        defaults={each.name: each.default_value for each in arguments if each.has_default_value()},
    )


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_text, value))}]"
    if value is None or isinstance(value, bool | int | float | complex | str | torch.dtype | torch.memory_format):
        return repr(value)
    return "a tensor" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
