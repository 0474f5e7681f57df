"""The findings that a training process sees for itself: they only need words."""

from collections.abc import Iterator, Sequence

from trainprint.core.findings import Finding
from trainprint.findings.evidence import RankEvidence, listed
from trainprint.store.records import Run


def setup_findings(run: Run, ranks: Sequence[RankEvidence]) -> Iterator[Finding]:
    facts = [rank.facts for rank in ranks]
    if lines := {name: line for each in facts for name, line in each.get("uninitialised", {}).items()}:
        made_at = next((f" It was made at {line}." for line in list(lines.values())[:1] if line), "")
        yield Finding(
            "uninitialised",
            run.first_step - 1,
            list(lines),
            f"No value was ever given to {listed(list(lines))}.{made_at}",
            "torch.empty(n), torch.Tensor(n) and to_empty() only reserve memory: fill it, as with torch.nn.init.",
        )
    if untied := next((each["untied"] for each in facts if "untied" in each), None):
        names = untied["tensors"]
        more = f" So did {len(names) // 2 - 1:,} more pairs." if len(names) > 2 else ""
        yield Finding(
            "untied",
            untied["step"],
            names,
            f"{listed(names[:2])} shared their storage, and no longer do.{more}",
            "Tie them by assigning the parameter itself, after any to(), to_empty() or load_state_dict(assign=True).",
        )
    if carried := next((each["carried"] for each in facts if "carried" in each), None):
        yield Finding(
            "gradients_not_cleared",
            carried["step"],
            carried["tensors"],
            f"The gradients of {listed(carried['tensors'])} still held those of the step before.",
            "Call the optimizer's zero_grad() once for each of its steps.",
        )
    if in_eval := next((each["in_eval"] for each in facts if "in_eval" in each), None):
        yield Finding(
            "training_in_eval",
            in_eval["step"],
            in_eval["tensors"],
            f"From step {in_eval['step']}, the model trains in eval mode, which turns off the dropout or the batch "
            f"statistics of {listed(in_eval['tensors'])}.",
            "Call model.train() before training, and again after each evaluation.",
        )
