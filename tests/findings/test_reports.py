"""Models of public bug reports. Those on listings, generators and workers are covered in test_hidden_inputs.py."""

import sys

import pytest

from tests.support import ROOT

REPORTS = ("orchestrator=none", "--", sys.executable, ROOT / "tests" / "scripts" / "reports.py")


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("schedule_stepped_for_each_batch", "never_updated", "The learning rate fell from 0.001"),
        ("layers_in_a_plain_list", "not_in_optimizer", "'hidden[0].weight'"),
        ("checkpointing_behind_frozen_embeddings", "no_gradient", "'adapters.0.weight'"),
    ],
)
def test_a_silent_mistake_is_one_finding(cli, name, code, words):
    findings = cli("record", *REPORTS, name).json["findings"]
    assert [(each["code"], words in each["reason"]) for each in findings] == [(code, True)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("angle_of_equal_directions", ["step 3, in gradient", "(AcosBackward0)"]),
        ("adam_in_float16", ["step 1, in weight", "in the optimizer", "its divisor has"]),
    ],
)
def test_a_nan_is_explained(cli, name, words):
    cli("record", *REPORTS, name)
    reason = cli("explain", "latest").json["reason"]
    assert all(each in reason for each in words), reason
