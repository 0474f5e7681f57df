"""The private names of torch that watching a training leans on. Each has a test, so that an upgrade fails loudly."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])

graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
"""-1 outside a backward pass. A forward pass inside one is activation checkpointing's recomputation."""
inside_functorch: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
"""True inside `torch.jit.trace`, where even a tensor's sizes are tensors."""
compiler_callback: Callable[[], Any] = eval_frame.get_eval_frame_callback
"""None, except below a call to something that torch.compile made."""

_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())

LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
CONVERTING_METHOD = "_apply"
"""The method of a module that `to`, `half`, `to_empty` and the like all go through."""

# Wrappers put these into the names of what they wrap; the model's own names have none of them.
WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def never_compiled(*, callees: bool) -> Callable[[F], F]:
    """Keep torch.compile from compiling a function and, with `callees`, whatever it calls."""

    def mark(function: F) -> F:
        action: Any = eval_frame._FrameAction
        strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


def newest_node_number() -> int:
    """Return the number of the autograd node that the running forward operator has made, if any."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node_number() -> int:
    node: Any = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def running_node_name() -> str | None:
    node: Any = torch._C._current_autograd_node()
    return None if node is None else str(node.name())


def is_only_tracing() -> bool:
    """Say whether operators are being traced or captured into a graph, and so may compute nothing now."""
    if is_jit_tracing() or any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def default_store() -> Any:
    """Return the key-value store through which the ranks of the default process group found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def break_graph() -> None:
    torch._dynamo.graph_break()


def anything_was_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and bool(dynamo.counters["stats"]["unique_graphs"])


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def is_fully_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def averages_only_at_intervals(wrapper: Any) -> bool:
    """Say whether a DDP wrapper runs local SGD, under which the replicas are meant to differ."""
    return any("localSGD" in getattr(hook, "__name__", "") for hook, _ in wrapper._comm_hooks)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's live table of parameters. `named_parameters` is too slow to call at every step."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children(module: nn.Module) -> dict[str, Any]:
    """A TorchScript module keeps its tables in objects that offer little more than `items`."""
    table = module._modules
    return table if isinstance(table, dict) else dict(table.items())


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    shard: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def times_written(tensor: torch.Tensor) -> int:
    """Count the changes in place, apart from those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def viewed_tensor(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def loader_state(iterator: Any) -> tuple[Any, Any, int, int]:
    """Return an iterator's data set and sampler, the batches that it has given in this epoch, and its workers."""
    return iterator._dataset, iterator._index_sampler, iterator._num_yielded, iterator._num_workers


def loss_targets(loss: torch.Tensor, max_nodes: int = 12) -> list[torch.Tensor]:
    """Return the labels that torch's loss functions saved for the backward pass, near the top of the graph."""
    targets: list[torch.Tensor] = []
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    for position, node in enumerate(nodes):
        if position == max_nodes:
            break
        saved = getattr(node, "_raw_saved_target", None)
        if saved is None:
            nodes += [child for child, _ in node.next_functions if child is not None and child not in nodes]
        elif saved.unpack_hook is None and saved.data is not None:
            # Unpacking through a hook would set off checkpointing's recomputation.
            targets.append(saved.data)
    return targets
