"""Where a NaN began: the step and the tensor in a verdict, and the operator from `explain`."""

import pytest

from tests.support import SMALL

TRAINING = """
import sys, torch

how = sys.argv[1]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-127)
batches, hidden_keys = torch.randn(6, 4, 4), torch.ones(4, 4).triu(1).bool()
if how == "data":
    batches.numpy()[2, 0, 0] = float("nan")
for step, batch in enumerate(batches, 1):
    now = how if step == 3 else None
    if now == "activation":
        model[1].register_forward_pre_hook(lambda _, inputs: inputs[0].log())
    hidden = model(batch)
    # Every step has a mask, and a NaN that is thrown away. Loss scaling skips the first.
    hidden = hidden.masked_fill(hidden_keys | (now == "mask"), -torch.inf)
    hidden = hidden.softmax(-1) * 1000
    hidden = hidden + torch.where(batch > 0, batch.sqrt(), 0)
    if now == "backward":
        hidden = hidden + (hidden - hidden).sqrt()
    if now == "overflow":
        hidden = (hidden * 100).half().float()
    if now == "memory":
        hidden = hidden + torch.empty(4)
    if now == "update":
        optimizer.state[model[0].bias]["exp_avg_sq"].fill_(-1e9)
    loss = hidden.square().mean()
    if step == 1:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    else:
        loss.backward()
        optimizer.step()
    optimizer.zero_grad()
"""


def line_of(words):
    return next(number for number, line in enumerate(TRAINING.splitlines(), 1) if words in line)


@pytest.mark.parametrize(
    ("how", "kind", "operator", "line", "words"),
    [
        ("backward", "gradient", "aten.div", "hidden - hidden", "(SqrtBackward0)"),
        ("activation", "loss", "aten.log", ".log()", "a negative value"),
        ("overflow", "loss", "aten._to_copy", ".half()", "overflows float16"),
        ("mask", "loss", "aten._softmax", ".softmax(", "a mask hides a whole row"),
        ("memory", "loss", "aten.empty", "torch.empty", "read before it is written"),
        ("update", "weight", "aten.sqrt", "        optimizer.step()", "a negative value"),
        ("data", "input", None, None, "No operator of that step made it"),
    ],
)
def test_the_first_nan_and_its_operator_are_named(cli, script, how, kind, operator, line, words):
    first = cli("record", "orchestrator=none", *script(TRAINING), how).json["first_nonfinite"]
    assert (first["step"], first["kind"], first["is_exact"]) == (3, kind, True)
    result = cli("explain", "latest")
    assert (result.code, result.json["against"], words in result.json["reason"]) == (0, None, True), result.out
    found = result.json["operator"]
    if operator is None:
        assert found is None
    else:
        assert found["name"].startswith(operator) and found["source"].endswith(f"train.py:{line_of(line)}")


def test_masks_and_skipped_steps_alone_are_finite(cli, script):
    result = cli("record", "orchestrator=none", "check_frequency=1", *script(TRAINING), "sound").json
    assert (result["status"], result["nonfinite"], result["first_nonfinite"]) == ("complete", False, None)


def test_a_verdicts_rerun_finds_the_activation(cli, script):
    verdict = cli("run", "orchestrator=none", *script(TRAINING), "activation").json
    assert (verdict["verdict"], "at step 3, in activation '1'" in verdict["reason"]) == ("nonfinite", True)
    assert "at step 3, in activation '1'. aten.log" in cli("explain", verdict["run"]).json["reason"]


def test_a_run_that_was_not_watched_says_so_and_explain_finds_the_step(cli, script):
    first = cli("record", "orchestrator=none", "every=2", *script(TRAINING), "backward").json["first_nonfinite"]
    assert (first["step"], first["is_exact"]) == (4, False)
    assert "at step 3, in gradient '2.bias'. aten.div" in cli("explain", "latest").json["reason"]


def test_a_built_in_workload_that_overflows(cli):
    verdict = cli("run", *SMALL, "workload.learning_rate=1e30").json
    assert (verdict["verdict"], "at step 2, in activation" in verdict["reason"]) == ("nonfinite", True), verdict


def test_runs_that_agree_in_nan_are_not_reproducible(cli, script, forked_audit):
    result = cli("audit", "--runs", "2", *script(TRAINING), "backward")
    assert (result.code, result.json["reproducible"], "step 3" in result.json["notes"][0]) == (3, None, True)
