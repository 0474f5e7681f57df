"""Where the batch differs, `compare` says how."""

import pytest
import torch

import trainprint

DATA = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
BATCHES = list(DATA[:32].split(4))
ORDER = torch.randperm(32, generator=torch.Generator().manual_seed(0))


def record(store, steps, held_out=DATA[:2]):
    """Each step is a batch, or a tuple of micro-batches."""
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with trainprint.record(model, optimizer, store=store) as recorder:
        for step in steps:
            for batch in step if isinstance(step, tuple) else [step]:
                model.train()(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step()
            with torch.no_grad():
                model.eval()(held_out)
    return recorder.run_id


@pytest.fixture(scope="module")
def reason_for(tmp_path_factory):
    store = tmp_path_factory.mktemp("batches")
    usual = record(store, BATCHES)
    return lambda *args: trainprint.compare(usual, record(store, *args), store=store).reason


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (BATCHES[::-1], "the same batches in another order."),
        (BATCHES[:3] + list(DATA[16:36].split(4)), "the same batches, shifted: the second is 1 batch ahead of"),
        (BATCHES[:3] + BATCHES[:5], "the same batches, shifted: the second is 3 batches behind"),
        (list(DATA[ORDER].split(4)), "the same samples in another order."),
        (list(DATA[1:33].split(4)), "the same samples, shifted: the second is 1 sample ahead of"),
        (
            [batch.split(2) for batch in BATCHES],
            "split otherwise: this step has one batch of 4 in the first run, and 2",
        ),
        (
            list(DATA[:32].split(8)),
            "split otherwise: this step has one batch of 4 in the first run, and one batch of 8",
        ),
        (list(DATA[::2].split(4)), "the runs share 16 of the next 32 samples"),
        (list(DATA[32:].split(4)), "the runs have other samples"),
    ],
)
def test_the_relation_of_the_batches_is_named(reason_for, steps, words):
    assert words in reason_for(steps)


def test_an_evaluations_batch_is_not_described_by_the_training_batches(reason_for):
    assert reason_for(BATCHES, DATA[2:4]).endswith("the batch differs before the model sees it.")
