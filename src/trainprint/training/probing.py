"""Runs the probe as a workload. A step is one round of all its cases, each with a fresh problem."""

import functools
import secrets
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import Annotated, Any

import torch
from pydantic import Field

from trainprint.core.errors import UsageError
from trainprint.core.plan import Plan
from trainprint.core.probe_result import ProbeError, ProbeResult
from trainprint.core.settings import Section, Settings
from trainprint.core.validation import validated
from trainprint.probe.cases import cases_for
from trainprint.probe.collectives import LINKS, collective_cases
from trainprint.probe.hardware import why_not_a_fault
from trainprint.probe.problem import Case, Problem
from trainprint.probe.rounds import run_round
from trainprint.probe.script import script_for
from trainprint.probe.trial import Trial
from trainprint.probe.wrong_answers import Kind
from trainprint.recorder.faults import FaultPlanter
from trainprint.recorder.platform import PlatformReader
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.sink import Sink
from trainprint.training.parallelism import Parallelism

# Examining a wrong answer takes seconds on a large device, and more of them would tell nothing new.
_MAX_FAULTS = 4
_MAX_ERRORS_KEPT = 100


class ProbeOptions(Section):
    seconds: Annotated[float, Field(ge=0, le=600)]


class Probing:
    def __init__(self, settings: Settings, plan: Plan, parallelism: Parallelism) -> None:
        assert settings.workload is not None
        if plan.sketches or plan.operators:
            raise UsageError("the probe trains nothing, so there is nothing to diff or to explain")
        options = validated(ProbeOptions, "workload", settings.workload.options)
        self._seconds = 0 if settings.dry_run else options.seconds
        self._plan, self._parallelism = plan, parallelism
        self._device = parallelism.connect(settings.device)
        self._rank, self._ranks = parallelism.rank_info.rank, parallelism.rank_info.ranks
        self._result = ProbeResult(seed=parallelism.gather(secrets.randbits(48))[0])
        self._drill = _Drill(plan.fault) if plan.fault and plan.fault["rank"] == self._rank else None
        self._computing_seconds = 0.0

    def build_recorder(self, sink: Sink) -> Recorder:
        """The trace holds how often each case was wrong, so it is the same for every run that passes."""
        plan = replace(self._plan, kinds=["activation"], every=1, fault=None)
        recorder = Recorder(plan, sink, PlatformReader(has_users_loop=False))
        recorder.summary.host = self._parallelism.rank_info.node
        return recorder

    def run(self, recorder: Recorder) -> None:
        recorder.start([torch.empty(0, device=self._device)])
        began = perf_counter()
        for step in range(1, (self._plan.last_step or 1) + 1):
            for trial in self._trials(step):
                self._take(trial, step, recorder)
            recorder.summary.probe = self._result.to_json()
            recorder.end_step()
        recorder.summary.metrics["computing_share"] = self._computing_seconds / (perf_counter() - began)
        if self._drill and not self._result.faults:
            recorder.summary.fault_problem = self._drill.problem()

    def _trials(self, step: int) -> Iterator[Trial]:
        own = cases_for(self._device)
        shared = list(collective_cases(self._device, self._rank, self._ranks)) if self._ranks > 1 else []
        if self._drill:
            own, shared = ([self._drill.beneath(case, step) for case in cases] for cases in (own, shared))
        # The collectives go first, while the ranks are in step. No rank may leave one out.
        yield from run_round(shared, [self._result.seed, step], self._device, 0)
        for trial in run_round(own, [self._result.seed, step, self._rank], self._device, self._seconds):
            yield trial
            if len([fault for fault in self._result.faults if fault.senders is None]) >= _MAX_FAULTS:
                return

    def _take(self, trial: Trial, step: int, recorder: Recorder) -> None:
        case, wrong = trial.case, trial.wrong
        found = ProbeResult(self._result.seed, results=trial.executions)
        self._computing_seconds += trial.computing_seconds
        if trial.skipped:
            found.skipped[case.name] = trial.skipped
        elif wrong is None:
            found.exact.append(case.name)
        elif wrong.kind is Kind.INEXACT:
            found.skipped[case.name] = f"its errors are those of {case.inexact_by}, which is inexact by design"
        else:
            found.errors.append(error := self._error(trial, step))
            # Another rank cannot repeat a collective by itself.
            if case.executions is None and not self._result.faults and not (error.doubt and self._result.errors):
                assert trial.problem is not None
                recorder.summary.probe_script = script_for(case, trial.problem, self._device, wrong.description)
        if not (found.errors and found.errors[0].doubt and len(self._result.errors) >= _MAX_ERRORS_KEPT):
            self._result = ProbeResult.merged([self._result, found])
        if not found.skipped:
            recorder.add("activation", case.name, torch.tensor(trial.wrong_executions))
        if found.errors:
            # A faulty device may not survive the rest of the round.
            recorder.summary.probe = self._result.to_json()
            recorder.save_summary()

    def _error(self, trial: Trial, step: int) -> ProbeError:
        case, wrong = trial.case, trial.wrong
        assert wrong is not None
        senders = None
        if case.executions is not None:
            senders = trial.wrong_slices if case.variant == LINKS else list(range(self._ranks))
        is_planted = self._drill is not None and self._drill.explains(trial, step)
        doubt = None if is_planted else why_not_a_fault(wrong.kind, case, self._device)
        return ProbeError(
            case.name,
            wrong.kind,
            wrong.description,
            step,
            self._rank,
            wrong.index,
            wrong.bit,
            doubt,
            senders,
            is_planted,
        )


class _Drill:
    """`fault.*` flips one bit of a result on the device, before it is compared. `fault.tensor` names the case."""

    def __init__(self, fault: dict[str, Any]) -> None:
        self._fault = fault | {"kind": "result"}
        self._planter = FaultPlanter(self._fault)
        self._case: str | None = None
        self._flips = 0

    def beneath(self, case: Case, step: int) -> Case:
        def draw(random: Any) -> Problem:
            problem = case.draw(random)

            @functools.wraps(problem.operator)
            def compute_and_flip(*operands: torch.Tensor, **options: Any) -> torch.Tensor:
                result = problem.operator(*operands, **options)
                self._offer(case.name, step, result)
                return result

            return replace(problem, operator=compute_and_flip)

        return replace(case, draw=draw)

    def explains(self, trial: Trial, step: int) -> bool:
        """Say whether the planted flips are all that was wrong."""
        is_in_place = (trial.case.name, step) == (self._case, self._fault["step"])
        is_one_bit = trial.wrong is not None and (trial.wrong.count, trial.wrong.bit) == (1, self._fault["bit"])
        return is_in_place and is_one_bit and trial.wrong_executions == self._flips

    def problem(self) -> str | None:
        return self._planter.problem()

    def _offer(self, case: str, step: int, result: torch.Tensor) -> None:
        if self._case is not None:
            if (case, step, "persistent") != (self._case, self._fault["step"], self._fault["recurrence"]):
                return
            self._planter = FaultPlanter(self._fault)
        self._planter.offer(step, "result", [(case, result)])
        if self._planter.problem() is None:
            self._case, self._flips = case, self._flips + 1
