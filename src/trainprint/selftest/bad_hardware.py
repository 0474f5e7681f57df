"""Damages the blame campaign's script as a faulty device would, without the script or the recorder knowing."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainprint.selftest.faults import Fault
from trainprint.selftest.injector import Injector


def install(model: nn.Sequential, optimizer: torch.optim.Optimizer, project: Path) -> None:
    """Take the next fault from the project's `faults` folder. It is in a file's name, since reading would be seen."""
    if not (orders := sorted(os.listdir(project / "faults"))):
        return
    os.remove(project / "faults" / orders[0])
    _, site, pattern, step, seed = orders[0].split("-")
    injector = Injector(Fault(site, pattern, "once", [int(step)], bit=12 + int(seed), seed=int(seed)))
    weight, steps = model.get_parameter("0.weight"), [1]

    def after_step(*_: Any) -> None:
        injector.write("weight", len(steps), [weight])
        steps.append(1)

    def after_backward(parameter: Any) -> None:
        injector.write("gradient", len(steps), [parameter.grad])

    model[0].register_forward_hook(lambda module, inputs, output: injector.write("forward", len(steps), [output]))
    weight.register_post_accumulate_grad_hook(after_backward)
    optimizer.register_step_post_hook(after_step)
