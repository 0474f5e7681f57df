from trainprint.diffing.ladder import diff_sides
from trainprint.diffing.side import Side

REFACTORED = """
    import sys
    import torch

    device, change = torch.device(sys.argv[1]), sys.argv[2]
    norm = torch.nn.LayerNorm(64, eps=1e-3 if change == "bug" else 1e-5)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), norm, torch.nn.GELU(), torch.nn.Linear(64, 8)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        inputs, labels = torch.randn(16, 32).to(device), torch.randint(8, (16,)).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=change != "none"):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def test_the_probe_passes(jobs):
    check = jobs.run(jobs.workload("probe"))
    assert check.verdict == "match", check.reason


def test_diff_tells_rounding_from_a_bug(jobs):
    def side(change):
        run = jobs.record(jobs.script("refactored", REFACTORED, change, calibrate=True))
        return Side(jobs.store, run, is_fresh=True)

    before = side("none")
    rounding, bug = (diff_sides(before, side(change)) for change in ("bf16", "bug"))
    assert rounding.result == "rounding", rounding.reason
    assert (bug.result, bug.first.module) == ("different", "1"), bug.reason
