"""Decides what it means that two executions of one call disagree. Nobody is blamed before this has run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from trainprint.core.operators import Distance
from trainprint.core.verdict import Verdict
from trainprint.digests.logical_bytes import unobserved
from trainprint.guarding.calls import Call, Execution, NotCoveredError, bytes_spanned, require_room
from trainprint.guarding.differences import Difference, ask_the_cpu
from trainprint.guarding.repeatability import RACY, repeatability_of
from trainprint.recorder.reproducer import KeptOperator

REPEATS = 8
_UNKNOWN_CAUSE = "Its kernel may be racy, and the hardware is not ruled out."


@dataclass(frozen=True)
class Mismatch:
    """What a sensor has to say of one operator."""

    verdict: Verdict
    words: str
    """They follow the operator's name."""
    shape: list[int]
    dtype: str
    index: list[int] | None = None
    bit: int | None = None
    distance: Distance | None = None
    save_reproducer: Callable[[Path], None] | None = None

    @classmethod
    def of(cls, verdict: Verdict, words: str, difference: Difference, save: Callable[[Path], None]) -> "Mismatch":
        shape, dtype = difference.shape, difference.dtype
        return cls(verdict, words, shape, dtype, difference.index, difference.bit, difference.distance, save)


def confirm(
    call: Call, inputs: bytes | None, first: Execution, second: Execution, *, is_first_live: bool = True
) -> Mismatch:
    """Repeat the call and judge it. `inputs` are the digests from before `first`. Raise if software explains it."""
    require_room(call.device, 2 * bytes_spanned(first.outputs))
    votes = Counter([first.digests, second.digests, *repeated(call)])
    require_same_inputs(call, inputs)
    if [each.shape for each in first.outputs] != [each.shape for each in second.outputs]:
        raise NotCoveredError("the size of their result varies")
    difference = Difference.between(first, second)
    usual, count = votes.most_common(1)[0]
    has_majority = 2 * count > votes.total()
    is_exact = repeatability_of(call.operator).has_fixed_order
    if not is_exact:
        _require_defined_and_ordered(call, difference)
    is_near = ask_the_cpu(call, difference)

    sentences = [f"gave two results for the same inputs. They differ in {difference.describe()}."]
    sentences.append(f"Of {votes.total()} executions, {f'{count} agree' if count > 1 else 'no two agree'}.")
    if is_first_live and has_majority:
        sentences.append(f"The training used {'the usual' if first.digests == usual else 'an odd'} result.")
    if is_near and sum(is_near) == 1:
        sentences.append("The CPU, in fp64, agrees with just one of the two.")

    # A race moves the lowest bits of a sum, and seldom gives the same result twice.
    is_scattered = difference.is_as_small_as_rounding and difference.bit is None and len(votes) > 2
    is_alone = call.device.type == "cpu" and torch.get_num_threads() == 1
    if is_exact:
        is_fault = not is_scattered
    else:
        is_clear = not difference.is_as_small_as_rounding and (has_majority or (is_near and sum(is_near) == 1))
        is_fault = bool(is_clear or (is_alone and not is_scattered))
    verdict = Verdict.CORRUPT if is_fault else Verdict.NONDETERMINISTIC
    words = " ".join(sentences if is_fault else [*sentences, _UNKNOWN_CAUSE])
    return Mismatch.of(verdict, words, difference, partial(save_reproducer, call, usual))


def repeated(call: Call) -> list[bytes]:
    return [Execution.of(call.run()).digests for _ in range(REPEATS)]


def require_same_inputs(call: Call, inputs: bytes | None) -> None:
    if inputs is not None and call.input_digests() != inputs:
        raise NotCoveredError("another thread or a collective wrote to their inputs meanwhile")


def save_reproducer(call: Call, usual: bytes, folder: Path) -> None:
    """Save the call with its usual result, so that the script passes on a sound device."""
    require_room(call.device, 3 * bytes_spanned(call.tensors))
    for _ in range(REPEATS):
        args, kwargs = call.fresh_arguments()
        with call.rewound_generator():
            kept = KeptOperator(call.operator, args, kwargs)
            result = call.operator(*args, **kwargs)
        execution = Execution.of(call.outputs_among(args, kwargs, result))
        if execution.digests == usual:
            break
    kept.save(folder, execution.outputs, result)


def _require_defined_and_ordered(call: Call, difference: Difference) -> None:
    """Ask torch. In its deterministic mode it refuses a racy kernel, and fills unwritten memory with a marker."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    filled_before = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    # torch's public setter would also change the compiler's settings.
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]
    try:
        values = difference.values_in(call.run())
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise NotCoveredError(RACY) from error
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
        torch.utils.deterministic.fill_uninitialized_memory = filled_before  # type: ignore[attr-defined]
    with unobserved():
        if values.is_floating_point():
            is_unwritten = values.double().isnan()
        else:
            is_unwritten = values if values.dtype is torch.bool else values == torch.iinfo(values.dtype).max
        if is_unwritten.all():
            raise NotCoveredError("they leave a part of their result unwritten")
