"""What `check` and `compare` say of a loop under `trainprint.record`, whose settings are a function's arguments."""

import copy

import pytest
import torch

import trainprint


@pytest.fixture(autouse=True)
def _deterministic_algorithms():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


def train(cli, *, name="loop", loss_weight=1.0, data_offset=0.0, after_step=None, resume=None):
    """Return the run's id. `after_step(step, parts)` sees the model, the optimizer and the scheduler."""
    torch.manual_seed(0)
    model, batches = torch.nn.Linear(24, 24), torch.randn(5, 8, 24) + data_offset
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = (model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    for part, state in zip(parts, resume or (), strict=False):
        part.load_state_dict(state)
    first_step = 3 if resume else 1
    with trainprint.record(model, optimizer, name=name, store=cli.store, first_step=first_step) as recorder:
        for step in range(first_step, 5):
            loss = model(batches[step]).square().mean() * loss_weight
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            parts[2].step()
            if after_step:
                after_step(step, parts)
            recorder.step(loss)
    return recorder.run_id


@pytest.fixture
def baseline(cli):
    run_id = train(cli)
    assert cli("baseline", "promote", run_id).code == 0
    assert cli("check", train(cli)).json["verdict"] == "match"
    return run_id


def test_another_argument_drains_nobody_and_explain_is_offered_only_for_arithmetic(cli, baseline):
    weighted = cli("check", train(cli, loss_weight=0.7)).json
    assert (weighted["verdict"], weighted["next"], weighted["suspects"]) == ("drift", "review", [])
    assert "hardware is not ruled out" in weighted["reason"]
    assert any("trainprint explain" in note for note in weighted["notes"])

    shifted = cli("check", train(cli, data_offset=0.1)).json
    assert (shifted["next"], shifted["divergence"]["kind"]) == ("review", "input")
    assert "trainprint explain" not in " ".join([shifted["reason"], *shifted["notes"]])


def test_zeroed_moments_are_a_large_difference_and_the_loss_has_its_own_column(cli, baseline):
    def zero_moments(step, parts):
        if step == 4:
            for state in parts[1].state.values():
                state["exp_avg_sq"].zero_()

    zeroed = train(cli, after_step=zero_moments)
    assert cli("compare", baseline, zeroed).json["size"] == pytest.approx(1)
    assert "4 2 of 13 none 1.0e+00" in " ".join(cli.text("compare", baseline, zeroed).out.split())


def test_an_equal_resume_does_not_list_the_schedulers_position_as_a_change(cli):
    states = {}

    def save(step, parts):
        states[step] = [copy.deepcopy(part.state_dict()) for part in parts]

    whole = train(cli, after_step=save)
    comparison = cli("compare", whole, train(cli, resume=states[2])).json
    assert (comparison["equal"], "optimizer" in comparison["changes"]) == (True, False)
