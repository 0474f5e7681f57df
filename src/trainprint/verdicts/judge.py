"""The verdict on a run: evidence, decision, and the move of the baseline that follows from it."""

from dataclasses import asdict
from datetime import UTC, datetime

from trainprint.store.records import Check, Run, new_id
from trainprint.store.store import Store
from trainprint.verdicts.case import Case, Policy
from trainprint.verdicts.reasons import reason
from trainprint.verdicts.rules import Decision, decide


def judge(store: Store, run: Run, policy: Policy, *, rerun: Run | None = None, can_rerun: bool) -> Check | None:
    """None when a rerun is needed first. The caller stores the check."""
    while True:
        case = Case(store, run, rerun, policy)
        decision = decide(case.evidence(can_rerun=can_rerun))
        if decision is None:
            return None
        # If another node moved the baseline meanwhile, the run must be held to that one.
        if _move_baseline(case, decision):
            return _check(case, decision)


def _move_baseline(case: Case, decision: Decision) -> bool:
    run, baseline, state = case.first.run, case.baseline, case.baselines
    if state is None:
        return True
    if decision.rule == "baselined":
        return bool(state.move(run, run.platform, action="create", provisional=True, reason="the first run"))
    if decision.rule != "match" or run.faulted:
        return True
    assert baseline is not None and case.baseline_run is not None
    provisional = baseline.provisional and baseline.node == run.node
    if not case.changes and provisional == baseline.provisional:
        return True
    action, platform = ("inherit", run.platform) if case.changes else ("confirm", baseline.platform)
    why = f"run {run.run} on {run.node} matched"
    return bool(state.move(case.baseline_run, platform, action=action, provisional=provisional, reason=why))


def _check(case: Case, decision: Decision) -> Check:
    suspect = case.suspect
    run, outcomes = suspect.run, suspect.outcomes
    other = case.second if suspect is case.first else case.first
    comparison = case.between_runs if decision.rule == "runs_disagree" else suspect.comparison
    divergence = case.split.divergence if case.split and decision.rule == "replicas" else None
    divergence = divergence or (comparison.divergence if comparison else None)
    node, device = run.node, run.device
    if divergence and decision.verdict == "corrupt":
        # What is drained is the host where it began, not all that took part.
        began = next(entry for entry in run.ranks if entry["rank"] == divergence.rank)
        device = began.get("device", device)
        node = (divergence.host or node) if len({entry["host"] for entry in run.ranks}) > 1 else node
    return Check(
        check=new_id(),
        checked=datetime.now(UTC),
        verdict=decision.verdict,
        recurrence=decision.recurrence,
        next=decision.next,
        exit_code=decision.exit_code,
        reason=reason(decision, case),
        name=run.name,
        node=node,
        run=run.run,
        rerun=other.run.run if other else None,
        baseline=case.baseline.run if case.baseline else run.run if decision.verdict == "baselined" else None,
        fingerprint=run.fingerprint,
        device=device,
        changes=case.changes,
        metrics=run.metrics,
        divergence=asdict(divergence) if divergence else None,
        expectations=[asdict(each) for each in (*outcomes.equality, *outcomes.finiteness, *outcomes.users)],
        notes=run.notes,
    )
