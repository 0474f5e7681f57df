"""The workloads and precisions on a GPU, through the command line."""

import pytest

from tests.workloads.harness import FAMILIES

CASES = [(name, "fp32") for name in FAMILIES] + [("encoder", each) for each in ("tf32", "bf16", "fp16", "fp8")]


@pytest.mark.parametrize(
    ("device", "name", "precision"),
    # The CPU's case keeps this test itself working where there is no GPU.
    [("cpu", "encoder", "fp16"), *(pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in CASES)],
)
def test_a_run_is_baselined_then_matches_and_a_flip_is_found(cli, device, name, precision):
    job = ["orchestrator=none", f"device={device}", f"workload={name}", f"precision={precision}", "steps=3"]
    job += ["batch_size=4", "check.max_slowdown=1000"]
    for expected in ("baselined", "match"):
        result = cli("run", *job)
        assert result.json.get("verdict") == expected, result.out + result.err
    flipped = cli("run", *job, "fault.step=2", "fault.kind=weight", "fault.bit=9").json
    assert (flipped["verdict"], flipped["recurrence"]) == ("corrupt", "transient")
    assert [flipped["divergence"][field] for field in ("step", "kind", "bit")] == [2, "weight", 9]
