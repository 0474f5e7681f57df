"""Prepares a training process for the rung and the noise that its plan asks for."""

from typing import Any

from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from trainprint.core.plan import Plan
from trainprint.digests.logical_bytes import unobserved
from trainprint.sketches.noise import perturb_weights
from trainprint.sketches.promotion import promote_process
from trainprint.sketches.saved_files import SavedFiles


def alter_process(plan: Plan) -> None:
    """Call this before the training builds anything."""
    assert plan.sketches is not None
    is_promoted, size = plan.sketches["rung"] == "fp64", plan.sketches["noise"]
    if is_promoted or size:
        SavedFiles(plan.folder).watch()
    if is_promoted:
        promote_process()
    if size:
        _perturb_loose_weights(size)


def _perturb_loose_weights(size: float) -> None:
    """Weights that no module holds are otherwise first seen after the forward pass."""
    add_group = Optimizer.add_param_group

    def add_and_perturb(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_group(optimizer, param_group)
        loose = [tensor for tensor in param_group["params"] if id(tensor) not in in_modules]
        with unobserved():
            perturb_weights([(f"loose {number}", tensor) for number, tensor in enumerate(loose)], size)

    in_modules: set[int] = set()
    register_module_parameter_registration_hook(lambda module, name, tensor: in_modules.add(id(tensor)))
    Optimizer.add_param_group = add_and_perturb  # type: ignore[method-assign, assignment]
