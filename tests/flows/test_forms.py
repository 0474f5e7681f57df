"""A schedule's form. tests/fleet/test_live.py submits it to a real server."""

import pytest

from tests.support import ROOT
from trainprint.core.errors import UsageError
from trainprint.flows.forms import JobForm


def form(**fields):
    return JobForm(**{"store": "store", "folder": "."} | fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"steps": 4, "overrides": ["steps=5"]}, "'steps=5' conflicts with 'steps=4'"),
        ({"size": "full", "overrides": ["size=tiny"]}, "conflicts"),
        ({"overrides": ["seed=1", "++seed=2"]}, "conflicts"),
        ({"workload": "lstm", "script": ["python"]}, "A script decides that itself"),
        ({"overrides": ["++node=other"]}, "the name of its own worker"),
        ({"overrides": ["seed=1,2"]}, "Turn on Sweep"),
        ({"overrides": ["python train.py"]}, "goes into Script"),
        ({"overrides": ["seed=1\n2"]}, "Write KEY=VALUE on one line"),
        ({"config_dir": "/nowhere"}, "Config Dir /nowhere is not a folder"),
        ({"store": " "}, "Store is empty"),
    ],
)
@pytest.mark.parametrize("node", ["n1", None])
def test_a_mistake_is_refused_in_the_forms_words(fields, words, node):
    with pytest.raises(UsageError) as refusal:
        form(**fields).jobs_on(node)
    assert words in str(refusal.value) and "--" not in str(refusal.value) and "Exception" not in str(refusal.value)


def test_stray_white_space_and_a_setting_given_twice_alike_are_no_mistake():
    overrides = [" seed=3\r\n", "", "steps=4", "size=full", "check.max_slowdown=0.5"]
    ((_, job),) = form(steps=4, device="cpu\n", overrides=overrides).jobs_on("n1")
    assert (job.seed, job.steps, job.size, job.device, job.node) == (3, 4, "full", "cpu", "n1")
    assert job.check.max_slowdown == 0.5


def test_the_users_own_workloads_are_among_the_choices():
    from trainprint.flows.scheduled import check_fleet

    schema = form(config_dir=str(ROOT / "tests/flows/conf")).with_choices(
        check_fleet.parameters.model_dump_for_openapi()
    )
    assert {"", "quirky", "lstm"} < set(schema["definitions"]["JobForm"]["properties"]["workload"]["enum"])
