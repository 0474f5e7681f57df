"""Climbs the ladder for two runs: their digests, both in fp64, and each in its own precision."""

import math
from dataclasses import replace

from trainprint.core.diff_result import Diff, Result, TensorError
from trainprint.core.errors import EvidenceError
from trainprint.core.ladder import STEPS_IN_FULL, Rung, coarsest, is_sketched
from trainprint.core.places import WHOLE_MODEL
from trainprint.diffing import wording
from trainprint.diffing.digests import is_cut_short, settle_by_digests
from trainprint.diffing.locating import Finding, first_finding, is_comparable_evaluation
from trainprint.diffing.measures import RungPair, StepMeasures, typical_tolerance
from trainprint.diffing.pairing import pair_tensors
from trainprint.diffing.side import Side
from trainprint.diffing.starts import data_start_error, refuse_unlike_trainings, weight_start_error
from trainprint.diffing.yardsticks import fp64_yardstick, less_exact_side, native_yardstick
from trainprint.store.sketches import Key, Sketches

_FP64_ROUNDING = 1e-12
# Above this tolerance in fp64, the training has amplified the noise so far that a step shows little.
_UNRESOLVED = 0.01
# No precision explains a relative error this large, and a tolerance this large excludes nothing.
_GROSS = 0.5
_STEPS_FOR_AN_OPTIMIZER = 3


def diff_sides(one: Side, other: Side) -> Diff:
    try:
        diff = settle_by_digests(one, other) or _Ladder((one, other)).climb()
    except EvidenceError as error:
        diff = Diff("inconclusive", str(error))
    return replace(diff, runs=[one.run.run, other.run.run])


class _Ladder:
    def __init__(self, sides: tuple[Side, Side]) -> None:
        self._sides = sides
        self._run_ids = [side.run.run for side in sides]
        self._first_step, self._last_step = sides[0].run.first_step, min(side.run.last_step for side in sides)
        self._pairing = pair_tensors(*self._sketches("native"))
        self._measured: dict[Rung, list[StepMeasures]] = {}
        self._notes = wording.unpaired_notes(self._pairing, self._run_ids)

    def climb(self) -> Diff:
        if unlike := refuse_unlike_trainings(self._sketches("native"), self._pairing):
            return self._answer(unlike.result, unlike.reason, unlike.first)
        trusted: set[Key] | None = None
        by_position: set[Key] = set()
        if problem := self._why_fp64_cannot_run():
            self._notes.append(
                f"The fp64 rung could not run, so a bug that is smaller than rounding stays unseen: {problem}."
            )
        else:
            wide = RungPair(self._sketches("fp64"), self._pairing, fp64_yardstick(self._sides, self._start_error()))
            self._measured["fp64"] = wide.measure(self._steps())
            self._note_what_fp64_left_out()
            if finding := self._first_finding("fp64", None):
                return self._with_finding("different", finding, "fp64")
            agreed = [
                each for step in self._measured["fp64"] for each in step.all if each.key.call and not each.exceeds
            ]
            trusted, by_position = {each.key for each in agreed}, {each.key for each in agreed if not each.is_pooled}
        in_fp64 = self._sketches("fp64") if "fp64" in self._measured else None
        native = RungPair(self._sketches("native"), self._pairing, native_yardstick(self._sides), by_position, in_fp64)
        self._measured["native"] = self._until_a_skipped_step(native.measure(self._steps()))
        if finding := self._first_finding("native", trusted):
            return self._with_native_finding(finding)
        return self._without_finding()

    def _sketches(self, rung: Rung) -> tuple[Sketches, Sketches]:
        return self._sides[0].sketches(rung), self._sides[1].sketches(rung)

    def _steps(self) -> list[int]:
        """List the steps that both sides sketched. The state that they leave behind stands as one more."""
        one, other = (side.run for side in self._sides)
        steps = [
            step for step in range(self._first_step, self._last_step + 1) if is_sketched(step - self._first_step + 1)
        ]
        # A script that is stopped at its last step never does what follows that step.
        is_same_end = one.workload.get("steps") == other.workload.get("steps") or self._last_step not in steps
        return [*steps, self._last_step + 1] if one.last_step == other.last_step and is_same_end else steps

    def _why_fp64_cannot_run(self) -> str | None:
        for side in self._sides:
            wide = side.sketches("fp64")
            if wide.failure:
                return f"for run {side.run.run}, {wide.failure.removesuffix('.')}"
            gradients = [each for key, each in wide.rows.items() if key.kind == "gradient"]
            if not side.run.nonfinite and not all(each.is_finite for each in gradients):
                return f"run {side.run.run} reaches NaN or infinity in fp64 alone"
        if math.isinf(weight_start_error(self._sketches("fp64"), self._pairing)):
            return "the two sides draw or compute other first weights in fp64"
        return None

    def _start_error(self) -> float:
        """Return how far apart the sides' first weights and data are in fp64, or 0 if they are the same."""
        wide = self._sketches("fp64")
        error = max(weight_start_error(wide, self._pairing), data_start_error(wide, self._pairing, self._first_step))
        if error < _FP64_ROUNDING:
            return 0.0
        self._notes.append(
            f"The first weights or data are {error:.1e} apart even in fp64, as they were rounded before they were "
            "loaded. The fp64 rung allows for that, and is coarser than it could be."
        )
        return error

    def _note_what_fp64_left_out(self) -> None:
        if any(side.is_compiled for side in self._sketches("native")):
            self._notes.append(
                "Compiled code ran eagerly in fp64. Its kernels were compared in their own precision only."
            )
        steps = self._measured["fp64"]
        if coarse := next((each for each in steps if (typical_tolerance(each.gradients) or 0) > _UNRESOLVED), None):
            self._notes.append(
                f"By step {coarse.step}, the training has amplified rounding so far that only gross errors would show."
            )

    def _until_a_skipped_step(self, steps: list[StepMeasures]) -> list[StepMeasures]:
        """Loss scaling skips a step whose gradients overflow, and the two sides are then at other weights."""
        if any(side.run.nonfinite for side in self._sides):
            return steps
        for position, step in enumerate(steps):
            if not all(each.is_finite for each in step.gradients):
                self._notes.append(
                    f"Loss scaling skipped step {step.step}, so the comparison in the sides' own precision ends with "
                    "that step's forward pass. Start with a smaller scale to cover more."
                )
                return [*steps[:position], replace(step, gradients=[], updates=[], evaluation=[])]
        return steps

    def _first_finding(self, rung: Rung, trusted: set[Key] | None) -> Finding | None:
        findings = (first_finding(step, self._sketches(rung), trusted) for step in self._measured[rung])
        return next(filter(None, findings), None)

    def _with_native_finding(self, finding: Finding) -> Diff:
        compiled = [side for side in self._sides if side.sketches("native").is_compiled]
        if len(compiled) == 1 and finding.stage != "data":
            eager = next(side for side in self._sides if side not in compiled).sketches("native")
            draws = [sketch.draws for sketch in finding.measure.sketches]
            is_unseen = not all(draws) and any(each.draws for each in eager.rows.values())
            if finding.stage == "masks" or (is_unseen and any(draws)):
                return replace(self._with_finding("inconclusive", finding, "native"), reason=wording.COMPILED_MASKS)
        if "fp64" not in self._measured:
            return self._with_finding("different", finding, "native")
        if compiled and finding.measure.error > _GROSS and finding.measure.is_finite:
            opening = "The code is the same computation in fp64, but what was compiled from it is not."
            return self._with_finding("different", finding, "native", opening)
        inexact = less_exact_side(self._sides)
        who = "one side" if inexact is None else f"the {('first', 'second')[inexact]} side"
        opening = f"It is the same computation in fp64, but {who} is less exact than {self._precision()} explains."
        return self._with_finding("precision", finding, "native", opening)

    def _with_finding(self, result: Result, finding: Finding, rung: Rung, opening: str = "") -> Diff:
        row = wording.table_row(finding.measure, rung, self._sides[1].sketches(rung))
        first = replace(row, module=finding.module or WHOLE_MODEL, source=finding.source)
        if first.step and first.step > self._last_step:
            first = replace(first, step=self._last_step)
            reason = (
                f"{opening} The steps agree, but the training ends with another '{first.tensor}': it changes after "
                f"step {self._steps()[-2]}, and that change differs by {first.error:.1e}."
            )
            return self._answer(result, reason.strip(), first, row.step)
        if finding.stage in ("data", "masks"):
            return self._answer("inconclusive", wording.describe(finding, first), first)
        return self._answer(result, f"{opening} {wording.describe(finding, first)}".strip(), first)

    def _without_finding(self) -> Diff:
        one, other = (side.run for side in self._sides)
        if trained := [each for side in self._pairing.unpaired for each in side if each.is_trained]:
            reason = "What could be paired agrees, but these weights are trained and have no counterpart"
            return self._answer("inconclusive", f"{reason}: {wording.listed(trained)}.")
        if one.last_step != other.last_step and not is_cut_short(one, other):
            ends = f"one side ends at step {one.last_step} and the other at step {other.last_step}"
            return self._answer("inconclusive", f"The steps that both took agree, but {ends}.")
        resolution = self._resolution()
        if resolution is None or resolution > _GROSS:
            why = (
                "no gradient or output could be paired" if resolution is None else "rounding alone changes it entirely"
            )
            return self._answer("inconclusive", f"Nothing shows whether it is the same training: {why}.")
        self._note_what_was_left_out()
        within = f"Every difference is within the measured noise of {self._precision()}"
        if "fp64" in self._measured:
            return self._answer("rounding", f"{within}, and both sides are the same computation in fp64.")
        return self._answer(
            "rounding", f"{within}. But fp64 could not run, so errors under {resolution:.1e} stay unseen."
        )

    def _note_what_was_left_out(self) -> None:
        count, sketches = self._last_step - self._first_step + 1, self._sketches("native")
        if self._sides[0].run.last_step != self._sides[1].run.last_step:
            self._notes.append(f"One run was stopped at step {self._last_step}, so later steps were not compared.")
        if (typical_tolerance(self._measured["native"][0].gradients) or 0) > _GROSS:
            self._notes.append(
                f"In {self._precision()}, rounding alone changes most of the first gradients entirely. The kernels of "
                "the backward pass were therefore hardly tested."
            )
        if count > STEPS_IN_FULL:
            self._notes.append(
                f"After the first {STEPS_IN_FULL} steps, only some were compared, with the updates between them."
            )
        if count < _STEPS_FOR_AN_OPTIMIZER and sketches[0].optimizers:
            self._notes.append(
                f"It takes {_STEPS_FOR_AN_OPTIMIZER} steps to show an optimizer's momentum. These runs have {count}."
            )
        evaluated = {
            key.step for side in sketches for key in side.rows if key.is_evaluation and key.step <= self._last_step
        }
        compared = {step.step for step in self._measured["native"] if is_comparable_evaluation(step, sketches)}
        if lone := sorted(evaluated - compared):
            self._notes.append(f"The evaluation at step {lone[0]} could not be lined up, and was not compared.")

    def _precision(self) -> str:
        return coarsest(*(side.precision for side in self._sides))

    def _resolution(self) -> float | None:
        found = []
        for steps in self._measured.values():
            first = next((step for step in steps if step.gradients or step.evaluation), None)
            if first and (tolerance := typical_tolerance(first.gradients or first.evaluation)) is not None:
                found.append(tolerance)
        return min(found, default=None)

    def _answer(self, result: Result, reason: str, first: TensorError | None = None, step: int | None = None) -> Diff:
        shown = step or (first.step if first else self._first_step)
        tensors = [
            wording.table_row(measure, rung, self._sides[1].sketches(rung))
            for rung, steps in self._measured.items()
            for each in steps
            if each.step == shown
            for measure in each.all
            if measure.key.kind != "input" or measure.exceeds
        ]
        tensors += [wording.unpaired_row(tensor) for side in self._pairing.unpaired for tensor in side]
        return Diff(result, reason, first, self._resolution(), tensors, self._notes)
