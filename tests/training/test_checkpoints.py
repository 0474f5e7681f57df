import random
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.workloads.harness import Training, hash_state
from trainprint.core.errors import StoreError, UsageError
from trainprint.training.checkpoints import load_weights, resume, save_checkpoint


def parts(training):
    return {"model": training.model, "optimizer": training.optimizer, "scaler": training.precision.scaler}


@pytest.fixture
def saved(tmp_path):
    training, path = Training("lstm"), tmp_path / "new" / "step-1.pt"
    training.record()
    save_checkpoint(path, **parts(training), step=1, extra={})
    return training, path


@pytest.mark.parametrize(
    ("name", "precision"), [("encoder", "fp16"), ("encoder", "fp8"), ("resnet101", "fp32"), ("ctr", "fp32")]
)
def test_a_resumed_training_ends_on_the_bits_of_an_unbroken_one(tmp_path, name, precision):
    def finish(training):
        losses = training.record()[-2:]
        return losses, training.digests[5], training.epochs, random.random(), np.random.random()

    expected = finish(Training(name, precision, f"checkpoint.dir={tmp_path}", "checkpoint.every=3", steps=5))
    resumed = Training(name, precision, f"resume={tmp_path / 'step-000003.pt'}", steps=5)
    assert finish(resumed) == expected
    assert list(resumed.digests) == [4, 5]


def test_weights_load_alone(saved):
    training, path = saved
    fresh = Training("lstm", "fp32", "seed=9")
    load_weights(path, fresh.model)
    assert hash_state(fresh.model) == hash_state(training.model)


def test_any_flipped_bit_or_cut_is_refused(saved):
    training, path = saved
    whole = path.read_bytes()
    for position in [0, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 20)]:
        flipped = whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
        for damaged in (flipped, whole[:position]):
            path.write_bytes(damaged)
            with pytest.raises(UsageError, match="checksum"):
                load_weights(path, training.model)


def test_a_checkpoint_of_another_training_names_the_difference(saved):
    _, path = saved
    with pytest.raises(UsageError, match=r"lstm.weight_ih_l0 is \[256, 16\] there, and \[128, 16\] here"):
        load_weights(path, Training("lstm", hidden_size=32).model)
    with pytest.raises(UsageError, match="another precision"):
        resume(path, **parts(Training("lstm", "fp16")))
    with pytest.raises(UsageError, match="for SGD, not AdamW"):
        resume(path, **parts(Training("encoder")))
    with pytest.raises(UsageError, match="No such file"):
        load_weights(path.with_name("absent.pt"), Training("lstm").model)


def test_objects_are_never_unpickled(saved):
    training, path = saved
    save_checkpoint(path, **parts(training), step=1, extra={"object": Path("x")})
    with pytest.raises(UsageError, match="other than tensors"):
        load_weights(path, training.model)


def test_a_failed_write_leaves_the_earlier_checkpoint(saved, monkeypatch):
    def fill_the_disk(state, file):
        file.write(b"half")
        raise OSError("No space left on device")

    training, path = saved
    before = path.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(StoreError, match="No space left"):
        save_checkpoint(path, **parts(training), step=2, extra={})
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]
