"""Finds the parameters that do not learn: no optimizer holds them, no gradient reaches them, or they never move."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from trainprint.core.facts import CollapsedRate, Trainable
from trainprint.core.findings import Finding
from trainprint.findings.evidence import RankEvidence, listed
from trainprint.store.records import Run

_MIN_STEPS = 2
# An optimizer may rest while another takes several steps, as a GAN's generator does.
_MIN_SIGHTINGS_BESIDE_AN_IDLE_OPTIMIZER = 10
# Behind a layer that starts at zero, as in LoRA, gradients are zero until that layer has moved.
_MIN_STEPS_OF_ZERO_GRADIENT = 4
# In fp32, an update that is this large beside its weight cannot be lost to rounding.
_VISIBLE_UPDATE = 1e-6
# A schedule that ends at zero is close to it for its last few steps.
_MIN_COLLAPSED_STEPS, _MIN_COLLAPSED_SHARE = 10, 0.2


def parameter_findings(run: Run, ranks: Sequence[RankEvidence]) -> Iterator[Finding]:
    parameters = _Parameters(ranks)
    has_steps = run.last_step - run.first_step + 1 >= _MIN_STEPS
    unreached = parameters.unreached() if has_steps and "gradient" in run.workload.kinds else []
    if unheld := parameters.unheld(has_steps=has_steps):
        # An optimizer that was built before a layer was replaced, or the model copied, holds the old parameters. That
        # is the same mistake.
        is_all_stale = parameters.with_gradient.isdisjoint(parameters.trainable)
        stale = [name for name in unreached if is_all_stale or name.startswith("param.")]
        unreached = [name for name in unreached if name not in stale]
        yield _not_in_optimizer(parameters, unheld, has_stale=bool(stale))
    if unregistered := next((rank.facts["unregistered"] for rank in ranks if "unregistered" in rank.facts), None):
        names = unregistered["tensors"]
        reason = (
            f"Gradients reach {listed(names)}, which the model keeps in a plain list or dict, and no update follows."
        )
        advice = "parameters() does not look into those. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList."
        yield Finding("not_in_optimizer", unregistered["step"], names, reason, advice)
    if unreached:
        yield _no_gradient(run, parameters, unreached)
    if unmoved := parameters.unmoved():
        yield _never_updated(run, parameters, unmoved)
    elif collapsed := ranks[0].facts.get("collapsed_rate") if ranks else None:
        yield from _collapsed_rate(run, collapsed, list(parameters.trainable))


class _Parameters:
    """All ranks together. A weight has moved if any of its shards has."""

    def __init__(self, ranks: Sequence[RankEvidence]) -> None:
        self._ranks = ranks
        self.trainable: dict[str, Trainable] = {}
        for rank in ranks:
            self.trainable = rank.facts.get("trainable", {}) | self.trainable
        self.outside = {name: each for rank in ranks for name, each in rank.facts.get("unheld", {}).items()}
        self.moved = set().union(*(rank.tally.moved_weights() for rank in ranks))
        self.still = set().union(*(rank.tally.weights() for rank in ranks)) - self.moved
        self.with_gradient = set().union(*(rank.tally.gradients() for rank in ranks))
        self.with_nonzero_gradient = set().union(*(rank.tally.nonzero_gradients() for rank in ranks))

    def unheld(self, *, has_steps: bool) -> list[str]:
        return [
            name
            for name, each in self.outside.items()
            if name in self.still
            and each["sightings"]
            >= (_MIN_SIGHTINGS_BESIDE_AN_IDLE_OPTIMIZER if each["has_idle_optimizer"] and self.moved else _MIN_STEPS)
            and (has_steps or not self.moved)
        ]

    def unreached(self) -> list[str]:
        return [name for name, each in self.trainable.items() if self._is_unreached(name, each)]

    def unmoved(self) -> list[str]:
        expected = [
            name
            for name, each in self.trainable.items()
            if name in self.with_nonzero_gradient and each.get("rated_steps", 0) >= _MIN_STEPS
        ]
        still = [name for name in expected if name in self.still]
        # A bias that cancels out has a gradient of rounding errors alone, and rightly stays where it is.
        matrices = [name for name in expected if self.trainable[name]["is_matrix"]] or expected
        if self.moved.isdisjoint(matrices):
            return still
        described = ((name, self.trainable[name]) for name in still)
        return [name for name, each in described if each["is_half"] or each.get("update", 0) > _VISIBLE_UPDATE]

    def _is_unreached(self, name: str, trainable: Trainable) -> bool:
        if name in self.with_nonzero_gradient:
            return False
        if name in self.with_gradient:
            # A bias may cancel out exactly, as in a loss on the difference of two outputs.
            is_dead = trainable["is_matrix"] and trainable.get("rated_steps", 0) >= _MIN_STEPS_OF_ZERO_GRADIENT
            return is_dead and not any(self._has_live_sibling(branch) for branch in trainable["branches"])
        if name not in self.still or trainable.get("lost_gradient", False) != trainable.get(
            "lost_all_gradients", False
        ):
            return False
        return not any(self._has_live_sibling(each) and each not in self._called for each in trainable["branches"])

    def _has_live_sibling(self, branch: str) -> bool:
        """Say whether this is an expert, a head or a layer that was not chosen while another one was."""
        return branch not in self._live and branch.rpartition(".")[0] in self._live

    @cached_property
    def _live(self) -> set[str]:
        return _with_parents(self.with_nonzero_gradient)

    @cached_property
    def _called(self) -> set[str]:
        return _with_parents(set().union(*(rank.tally.called_modules() for rank in self._ranks)))


def _with_parents(names: set[str]) -> set[str]:
    return {".".join(parts[:end]) for name in names for parts in [name.split(".")] for end in range(len(parts) + 1)}


def _not_in_optimizer(parameters: _Parameters, names: list[str], *, has_stale: bool) -> Finding:
    advice = "Give them to an optimizer. If they are meant to be frozen, call requires_grad_(False) on them."
    if all(parameters.outside[name]["has_idle_optimizer"] for name in names):
        advice = "An optimizer holds them, and never stepped: call its step()."
    elif has_stale:
        advice = "The optimizer holds tensors that are no longer in the model. Build it after the model's last change."
    step = min(parameters.outside[name]["step"] for name in names)
    return Finding("not_in_optimizer", step, names, f"Gradients reach {listed(names)}, and no update follows.", advice)


def _no_gradient(run: Run, parameters: _Parameters, names: list[str]) -> Finding:
    advice = (
        "Look for detach(), .data or no_grad() on the way to the loss, a reentrant checkpoint whose inputs need no "
        "gradient, or a layer that is never called. If they are meant to be frozen, call requires_grad_(False) on them."
    )
    reason = f"An optimizer holds {listed(names)}, which no gradient ever reached."
    if all(parameters.trainable[name].get("lost_all_gradients") for name in names):
        reason = f"The gradients of {listed(names)} were gone each time that the optimizer stepped."
        advice = "Call zero_grad() before backward() or after step(), and not between them."
    elif parameters.with_gradient.issuperset(names):
        reason = f"The gradients of {listed(names)} were exactly zero at every step."
        advice = "Look for layers that all start at zero, round() or argmax(), or zero_grad() just before step()."
    return Finding("no_gradient", run.first_step, names, reason, advice)


def _never_updated(run: Run, parameters: _Parameters, names: list[str]) -> Finding:
    advice = "Look for a learning rate that is far too small, or for code that puts the old weights back."
    if any(parameters.trainable[name]["is_half"] for name in names):
        advice = "The updates are lost to rounding in 16 bits. Keep the weights in float32, and use autocast."
    reason = f"Not one bit of {listed(names)} ever moved, in spite of gradients and a learning rate above zero."
    return Finding("never_updated", run.first_step, names, reason, advice)


def _collapsed_rate(run: Run, collapsed: CollapsedRate, names: list[str]) -> Iterator[Finding]:
    steps, all_steps = (run.last_step - step + 1 for step in (collapsed["step"], run.first_step))
    if steps >= max(_MIN_COLLAPSED_STEPS, _MIN_COLLAPSED_SHARE * all_steps):
        reason = (
            f"The learning rate fell from {collapsed['peak']:.3g} to {collapsed['rate']:.3g}, so the last {steps:,} of "
            f"{all_steps:,} steps hardly updated the weights."
        )
        advice = (
            "Look for a schedule that counts epochs and is stepped for each batch, or that is shorter than the run."
        )
        yield Finding("never_updated", collapsed["step"], names, reason, advice)
