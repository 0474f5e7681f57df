"""Turns what the ranks of a run noted into its findings. One mistake gives one finding."""

from collections.abc import Sequence

from trainprint.core.findings import Finding
from trainprint.findings.batches import batch_findings
from trainprint.findings.evidence import RankEvidence
from trainprint.findings.parameters import parameter_findings
from trainprint.findings.setup import setup_findings
from trainprint.store.records import Run

_REPLICA_ADVICE = {
    "gradient": "Call the DDP wrapper itself, and take no step under no_sync(), so that the gradients are reduced.",
    "weight": "Look for code that changes the weights or the optimizer on some ranks only.",
}


def examine(run: Run, ranks: Sequence[RankEvidence]) -> list[Finding]:
    found = [*setup_findings(run, ranks), *_replicas(run)]
    # NaN hides whether a weight would have moved.
    if not run.nonfinite:
        # A parameter that takes the place of a tied one is often in no optimizer, which is the same mistake.
        untied = {name for finding in found if finding.code == "untied" for name in finding.tensors}
        found += [each for each in parameter_findings(run, ranks) if not (untied and untied.issuperset(each.tensors))]
    # A built-in workload's order of samples is fixed on purpose.
    if run.workload.is_script:
        found += batch_findings(run, ranks)
    return sorted(found, key=lambda finding: finding.step)


def _replicas(run: Run) -> list[Finding]:
    if run.replica_split is None:
        return []
    place = run.replica_split.divergence
    reason = f"Ranks that must hold the same bits differ, from {place.describe(with_rank=True)}."
    is_own_mistake = run.workload.is_script and place.bit is None and not run.replica_split.unlike
    advice = "The run's verdict says whether a node is suspected."
    if is_own_mistake:
        advice = _REPLICA_ADVICE.get(place.kind, _REPLICA_ADVICE["weight"])
    return [Finding("replicas_differ", place.step, [place.tensor], reason, advice)]
