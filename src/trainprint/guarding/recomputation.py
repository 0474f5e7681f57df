"""The second sensor: compares what activation checkpointing recomputes with what the forward pass gave.

An operator is known by its inputs' digests, so this works with any library's checkpointing, in any order.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from trainprint.core.guard_result import Coverage
from trainprint.core.places import Flip
from trainprint.core.verdict import Verdict
from trainprint.digests.tensors import describe
from trainprint.digests.value import DIGEST_BYTES, Digest, classify_flip, locate
from trainprint.guarding.calls import Call, Execution, NotCoveredError
from trainprint.guarding.confirmation import Mismatch, repeated, require_same_inputs, save_reproducer
from trainprint.guarding.repeatability import repeatability_of
from trainprint.recorder.kernel_choice import kernel_conditions

_MAX_OPERATORS = 200_000
_OTHER_NUMBERS = (
    "drew other random numbers when checkpointing recomputed it, so the gradients belong to another forward pass. "
    "Look for preserve_rng_state=False, or a generator of your own."
)


class Recomputation:
    """It lasts for one step."""

    def __init__(self, coverage: Coverage) -> None:
        self._coverage = coverage
        self._seen: dict[Any, dict[bytes, set[bytes]]] = defaultdict(dict)
        """The outputs of the forward pass, by their operator's signature and then by its inputs."""
        self._count = 0
        self._has_diverged = False

    def see_forward(self, call: Call, inputs: bytes, live: Execution) -> None:
        if self._count < _MAX_OPERATORS:
            self._count += 1
            self._seen[_signature(call)].setdefault(inputs, set()).add(live.digests)

    def check(self, call: Call, inputs: bytes, live: Execution) -> Mismatch | None:
        """Take an operator that records gradients inside a backward pass."""
        if (by_inputs := self._seen.get(_signature(call))) is None:
            # It is a part of a second derivative, or its settings have changed.
            return None
        if (outputs := by_inputs.get(inputs)) is None:
            return self._explain_other_inputs(call, inputs, list(by_inputs))
        if live.digests in outputs:
            self._coverage.recomputed_operators += 1
            return None
        had_diverged, self._has_diverged = self._has_diverged, True
        if call.is_random:
            dtype, shape = describe(live.outputs[0])
            return None if had_diverged else Mismatch(Verdict.NONDETERMINISTIC, _OTHER_NUMBERS, list(shape), dtype)
        return self._explain_other_outputs(call, inputs, live, next(iter(outputs)))

    def _explain_other_inputs(self, call: Call, inputs: bytes, known: list[bytes]) -> Mismatch:
        """Counters, running statistics and Python's own generator change by design. A single bit does not."""
        if not self._has_diverged and self._count < _MAX_OPERATORS:
            self._has_diverged = not call.roles.mutated
            words = "was recomputed by checkpointing from an input that has changed in bit {} of one element."
            for each in known:
                if mismatch := _single_flip(call.inputs, each, inputs, words):
                    return mismatch
        raise NotCoveredError("checkpointing recomputed them from other inputs")

    def _explain_other_outputs(self, call: Call, inputs: bytes, live: Execution, forward: bytes) -> Mismatch:
        words = "gave another result when checkpointing recomputed it from the same inputs."
        flip = _single_flip(live.outputs, forward, live.digests, f"{words} They differ in bit {{}} of one element.")
        repeatability = repeatability_of(call.operator)
        if why := repeatability.why_not(call.device):
            if flip and repeatability.never_replayed:
                return flip
            raise NotCoveredError(why)
        votes = Counter([forward, live.digests, *repeated(call)])
        require_same_inputs(call, inputs)
        usual, count = votes.most_common(1)[0]
        # cuDNN may choose its algorithm anew in the backward pass's thread.
        is_exact = repeatability.has_fixed_order and (call.device.type == "cpu" or "conv" not in repeatability.name)
        is_fault = flip or (is_exact and 2 * count > votes.total())
        words = f"{flip.words if flip else words} Of {votes.total()} executions, {count} agree."
        dtype, shape = describe(live.outputs[0])
        return Mismatch(
            Verdict.CORRUPT if is_fault else Verdict.NONDETERMINISTIC,
            words if is_fault else f"{words} The cause is unknown.",
            list(shape),
            dtype,
            bit=flip.bit if flip else None,
            save_reproducer=partial(save_reproducer, call, usual),
        )


def _signature(call: Call) -> Any:
    shapes = tuple((each.shape, each.dtype) for each in call.inputs)
    settings = call.roles.settings(call.args, call.kwargs)
    return call.operator, shapes, *settings.values(), *kernel_conditions(call.inputs).values()


def _single_flip(tensors: Sequence[Tensor], before: bytes, after: bytes, words: str) -> Mismatch | None:
    """Report a difference of one bit in one large tensor, which no change of software gives."""
    starts = range(0, len(after), DIGEST_BYTES)
    pairs = [(before[start : start + DIGEST_BYTES], after[start : start + DIGEST_BYTES]) for start in starts]
    changed = [(describe(tensor), *pair) for tensor, pair in zip(tensors, pairs, strict=True) if pair[0] != pair[1]]
    if len(changed) != 1:
        return None
    (dtype, shape), old, new = changed[0]
    location = locate(Digest(dtype, shape, old), digest := Digest(dtype, shape, new))
    if classify_flip(digest, location) is not Flip.CLEAR:
        return None
    return Mismatch(Verdict.CORRUPT, words.format(location.bit), list(shape), dtype, bit=location.bit)
