"""Trainings in which rounding has large effects, and must still be called rounding."""

from trainprint.selftest import diff_cases

GATES = """
import sys, torch
torch.manual_seed(0)
first, last = torch.nn.Linear(256, 2048), torch.nn.Linear(2048, 8)
model = torch.nn.Sequential(first, torch.nn.ReLU(), last)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    x = torch.randn(2048, 256)
    plain, other = first(x), torch.nn.functional.linear(x.flip(1), first.weight.flip(1), first.bias)
    print("flipped gates:", int(((plain > 0) != (other > 0)).sum()))
    last((other if sys.argv[1:] else plain).relu()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LONG_SUM = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)), torch.nn.LayerNorm(8))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
torch.set_num_threads(2 if "threads" in sys.argv else 1)
x = torch.randn(16384, 8)
with torch.autocast("cpu", enabled="bf16" in sys.argv):
    (model(x).float() - torch.arange(8)).square().mean().backward()
optimizer.step()
"""


def test_a_gate_that_rounding_flips_is_no_bug(cli, script):
    first = cli("record", "orchestrator=none", *script(GATES)).json["run"]
    result = cli("diff", first, *script(GATES), "other_order")
    assert "flipped gates: 0" not in result.err.splitlines()[0], "the model is too small to show it"
    assert result.json["result"] == "rounding", result.json["reason"]
    gradients = [row for row in result.json["tensors"] if (row["rung"], row["kind"]) == ("native", "gradient")]
    assert max(row["error"] for row in gradients) > 1e-5


def test_a_bias_of_a_kernel_counts_only_if_one_side_lacks_it(cli, script):
    """On a CPU, layer norm adds its gradients up in bf16, and most of a long sum is lost."""
    first = cli("record", "orchestrator=none", *script(LONG_SUM), "bf16").json["run"]
    assert cli("diff", first, *script(LONG_SUM), "bf16", "threads").json["result"] == "rounding"
    result = cli("diff", first, *script(LONG_SUM)).json
    assert (result["result"], result["first"]["module"]) == ("precision", "4")


def test_the_campaign_scores_real_ranks_and_the_rivals(cli, monkeypatch):
    """Attention's key bias has a true gradient of zero, which Adam amplifies."""
    changes = {change.name: change for change in diff_cases.CHANGES}
    reference = diff_cases.Reference("transformer", "fp32", 3)
    chosen = ("fused", "fsdp", "epsilon", "never_reduced")
    trials = [diff_cases.Trial(reference, changes[name]) for name in chosen]
    monkeypatch.setattr(diff_cases, "draw_trials", lambda seed, count: trials)
    result = cli("selftest", "--diff")
    assert [case["result"] for case in result.json["cases"]] == ["rounding"] * 2 + ["different"] * 2
    assert (result.code, result.json["counts"]["placed"]) == (0, 2)
    assert result.json["methods"]["loss_curve"]["caught"] < result.json["methods"]["diff"]["caught"]


def test_the_whole_campaign_has_enough_kinds_and_models():
    trials = diff_cases.draw_trials(0, 2)
    assert len({trial.change for trial in trials if trial.change.place is None}) >= 12
    assert len({trial.change for trial in trials if trial.change.place}) >= 15
    assert len({trial.reference for trial in trials}) == len(diff_cases.MODELS) * len(diff_cases.PRECISIONS)
