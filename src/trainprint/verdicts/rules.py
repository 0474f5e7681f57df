"""The rules that turn evidence into a verdict. Nothing here reads or writes anything."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# Worst first: several verdicts sum up to the first of these that occurs.
VERDICTS = ("corrupt", "nonfinite", "nondeterministic", "drift", "slow", "unmet", "inconclusive", "baselined", "match")
_EXIT_CODES = {"match": 0, "baselined": 0, "inconclusive": 3}
_NEXT = {"match": "none", "baselined": "none", "inconclusive": "retry", "corrupt": "drain", "slow": "drain"}

Standing = Literal["damaged", "missing", "itself", "same_platform", "other_platform"]
Blame = Literal["one_host", "several_hosts", "platform"]


@dataclass(frozen=True)
class Observed:
    """One run, as held to the baseline."""

    complete: bool = True
    finite: bool = True
    equal: bool = False
    """To the baseline, in every digest."""
    miscomputed: bool = False
    """A digest differs from the baseline's, while all inputs so far were equal."""
    stopped_short: bool = False
    slow: bool = False
    meets_expectations: bool = True
    replicas_agree: bool = True

    @property
    def finished(self) -> bool:
        return self.complete and not self.stopped_short


@dataclass(frozen=True)
class Evidence:
    baseline: Standing
    run: Observed
    rerun: Observed | None = None
    runs_agree: bool = False
    """The run and its rerun, in every digest."""
    can_rerun: bool = True
    strict: bool = True
    may_create_baseline: bool = True
    fit_as_baseline: bool = True
    baseline_is_unconfirmed: bool = False
    """It is provisional, and another node's."""
    drift_is_allowed: bool = False
    """The user allows drift, and this one is within the limits."""
    replica_blame: Blame = "one_host"
    """Where replicas disagree: what that points at."""


@dataclass(frozen=True)
class Decision:
    verdict: str
    rule: str
    """Which rule gave it, for choosing the words."""
    recurrence: str | None = None

    @property
    def exit_code(self) -> int:
        return 0 if self.rule == "allowed_drift" else exit_code(self.verdict)

    @property
    def next(self) -> str:
        if self.rule == "allowed_drift":
            return "none"
        # Trying again would give the same answer.
        needs_a_person = self.rule in ("damaged", "no_baseline", "either_node", "unfit", "replicas")
        return "review" if needs_a_person and self.verdict != "corrupt" else next_action(self.verdict)


def decide(evidence: Evidence) -> Decision | None:
    """The first rule that applies. None when the run must be run again first."""
    run, rerun = evidence.run, evidence.rerun
    runs = [run, rerun] if rerun else [run]
    is_split = not all(each.replicas_agree for each in runs)
    if evidence.baseline == "damaged":
        return Decision("inconclusive", "damaged")
    if evidence.baseline == "missing" and not evidence.may_create_baseline and run.finished and not is_split:
        return Decision("inconclusive", "no_baseline")

    awaits_rerun = rerun is None and evidence.can_rerun
    if (
        evidence.baseline != "itself"
        and not is_split
        and all(each.finished and each.finite and each.equal for each in runs)
    ):
        if all(each.slow for each in runs):
            return None if awaits_rerun else Decision("slow", "slow")
        return Decision("match", "match") if run.meets_expectations else Decision("unmet", "unmet")
    if awaits_rerun and (run.finished or run.miscomputed):
        return None

    miscomputed = evidence.strict and any(each.miscomputed for each in runs)
    if miscomputed and evidence.baseline == "same_platform":
        recurrence = _recurrence(evidence)
        if recurrence == "persistent" and evidence.baseline_is_unconfirmed and not is_split:
            return Decision("inconclusive", "either_node", recurrence)
        return Decision("corrupt", "corrupt", recurrence)
    if is_split:
        return _on_split_replicas(evidence)
    if not all(each.finished for each in runs):
        return Decision("inconclusive", "unfinished")
    if miscomputed and evidence.baseline == "other_platform" and sum(each.equal for each in runs) == 1:
        return Decision("corrupt", "corrupt", "transient")
    if rerun and not evidence.runs_agree:
        return Decision("nondeterministic", "runs_disagree")
    if rerun is None and evidence.baseline == "same_platform":
        return Decision("nondeterministic", "differs_without_rerun")
    if not run.finite and (rerun or evidence.baseline != "other_platform"):
        return Decision("nonfinite", "nonfinite")
    if evidence.baseline in ("same_platform", "other_platform"):
        allowed = evidence.drift_is_allowed and run.finite and run.meets_expectations
        return Decision("drift", "allowed_drift" if allowed else "drift")
    if not run.meets_expectations:
        return Decision("unmet", "unmet")
    if not evidence.fit_as_baseline:
        return Decision("inconclusive", "unfit")
    return Decision("baselined", "itself" if evidence.baseline == "itself" else "baselined")


def _on_split_replicas(evidence: Evidence) -> Decision:
    """Replicas are given the same gradients, so on like platforms only a fault can part them."""
    if evidence.replica_blame == "platform":
        return Decision("drift", "replicas")
    if not evidence.strict:
        return Decision("nondeterministic", "replicas")
    rerun = evidence.rerun
    recovered = rerun is not None and rerun.finished and (rerun.replicas_agree or evidence.run.replicas_agree)
    verdict = "corrupt" if evidence.replica_blame == "one_host" else "inconclusive"
    return Decision(verdict, "replicas", "transient" if recovered else _recurrence(evidence))


def _recurrence(evidence: Evidence) -> str | None:
    run, rerun = evidence.run, evidence.rerun
    if rerun is None or not rerun.finished:
        return None
    if run.equal or rerun.equal:
        return "transient"
    return "persistent" if evidence.runs_agree else "intermittent"


def worst(verdicts: Iterable[str]) -> str:
    """No verdict at all is no pass."""
    return min(verdicts, key=VERDICTS.index, default="inconclusive")


def exit_code(verdict: str) -> int:
    return _EXIT_CODES.get(verdict, 1)


def next_action(verdict: str) -> str:
    return _NEXT.get(verdict, "review")
