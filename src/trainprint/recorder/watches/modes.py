"""Watches for trainable parts of a model that are trained in eval mode."""

from collections.abc import Iterable

from torch import nn

from trainprint.core.facts import Facts
from trainprint.core.places import WHOLE_MODEL
from trainprint.recorder.names import Model, Named


class ModeWatch:
    def __init__(self, facts: Facts) -> None:
        self.called: dict[str, bool] = {}
        """The `training` flag of each module at its last call with gradients on. The hooks fill it."""
        self.in_eval: list[str] = []
        """The modules that the last backward pass found called in eval mode."""
        self._facts = facts
        self._were_training: set[str] = set()
        self._suspects: list[tuple[list[str], set[int]]] = []
        """For each part that is in eval mode, its layers that this changes, and the ids of its parameters."""

    def backward_begins(self, models: Iterable[Model], *, is_due: bool) -> None:
        if not self.called:
            return
        in_eval = [] if all(self.called.values()) else [name for name, mode in self.called.items() if not mode]
        if in_eval != self.in_eval or is_due:
            self.in_eval = in_eval
            self._suspects = [each for model in models for each in self._suspects_in(model)] if in_eval else []
            self._were_training.update(name for name, mode in self.called.items() if mode)
        self.called.clear()

    def see_gradients(self, step: int, named: Named) -> None:
        """A part counts only in a step that updates it. A GAN's critic may be in eval mode while the other learns."""
        if self._suspects and "in_eval" not in self._facts:
            updated = {id(parameter) for _, parameter in named if parameter.grad is not None}
            if layers := [name or WHOLE_MODEL for names, own in self._suspects if own & updated for name in names]:
                self._facts["in_eval"] = {"step": step, "tensors": layers}

    def _suspects_in(self, model: Model) -> Iterable[tuple[list[str], set[int]]]:
        modules, outer = model.modules(), None
        for name, module in modules:
            if module.training or (outer is not None and _is_within(name, outer)):
                continue
            outer = name
            # A single layer that is put into eval mode is frozen on purpose.
            if _depends_on_mode(module) and next(module.children(), None) is None:
                continue
            called = [each for each in self.in_eval if _is_within(each, name)]
            layers = {
                each: layer
                for each, layer in modules
                if called and _is_within(each, name) and not layer.training and _depends_on_mode(layer)
            }
            parameters = list(module.parameters())
            # Frozen batch norm, or a partly frozen backbone, is in eval mode from the start.
            is_whole = all(each.requires_grad for each in parameters) and any(map(_drops, layers.values()))
            if layers and (is_whole or not self._were_training.isdisjoint(called)):
                yield list(layers), {id(each) for each in parameters if each.requires_grad}


def _is_within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")


def _depends_on_mode(module: nn.Module) -> bool:
    return _drops(module) or vars(module).get("track_running_stats") is True or _calls_dropout(module)


def _calls_dropout(module: nn.Module) -> bool:
    """Say whether its own code has the likes of `functional.dropout(x, training=self.training)`."""
    names = getattr(getattr(getattr(type(module), "forward", None), "__code__", None), "co_names", ())
    is_own_code = not type(module).__module__.startswith("torch.")
    return is_own_code and "training" in names and "dropout" in names and not hasattr(module, "dropout")


def _drops(module: nn.Module) -> bool:
    names = ("p", "drop_prob") if "Drop" in type(module).__name__ else ("dropout", "attention_dropout")
    return any(isinstance(rate := vars(module).get(name), float) and rate > 0 for name in names)
