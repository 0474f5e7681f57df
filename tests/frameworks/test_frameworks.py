"""Real training frameworks repeat, stay one platform whatever their caches hold, and do not hide a flipped bit."""

import json
import random
import shutil
import sys
from pathlib import Path

import pytest

from trainprint.store.store import Store

HERE = Path(__file__).parent
RUN = ("run", "orchestrator=none")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Work in an empty project, with an empty home folder, which is where libraries keep their caches."""
    for name in ("project", "home"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_DATASETS_CACHE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


def make_baseline(cli, *words):
    """The first run finds every cache cold, and its rerun finds them warm."""
    verdict = cli(*RUN, *words)
    assert verdict.json["verdict"] == "baselined", verdict.out + verdict.err
    assert verdict.json["findings"] == []
    first, rerun = (Store(cli.store).run(verdict.json[name]) for name in ("run", "rerun"))
    assert first.platform.changes_to(rerun.platform) == {}
    return first


def assert_matches(cli, *words):
    verdict = cli(*RUN, *words).json
    assert (verdict["verdict"], verdict["changes"]) == ("match", {}), verdict["reason"]
    assert len(cli("baseline", "list").json) == 1


def assert_a_flip_is_corrupt(cli, *words):
    fault = ("fault.step=2", "fault.bit=20", "fault.recurrence=persistent")
    verdict = cli(*RUN, *fault, *words).json
    found = [verdict[name] for name in ("verdict", "recurrence", "next", "changes")]
    assert found == ["corrupt", "persistent", "drain", {}], verdict["reason"]
    assert [verdict["divergence"][name] for name in ("step", "kind", "bit")] == [2, "gradient", 20]


def write_reviews_and_model():
    import transformers

    draw = random.Random(0)
    reviews = [{"text": "".join(draw.choices("abcdef", k=8)), "label": draw.randrange(2)} for _ in range(40)]
    Path("reviews.jsonl").write_text("\n".join(map(json.dumps, reviews)))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=128, **sizes)).save_pretrained("pretrained")


def test_hugging_faces_trainer_with_datasets_lora_and_resume(cli, home, monkeypatch):
    write_reviews_and_model()
    command = ("--", sys.executable, HERE / "with_trainer.py", "output")
    baseline = make_baseline(cli, *command)
    assert baseline.last_step == 4
    assert list(home.rglob("*.arrow"))

    # A cache that is cold again, and lies somewhere else.
    monkeypatch.setenv("HF_HOME", str(home / "elsewhere"))
    assert_matches(cli, *command)

    resumed = cli("record", "orchestrator=none", "first_step=3", *command[:-1], "resumed", "output/checkpoint-2").json
    assert (resumed["status"], resumed["last_step"]) == ("complete", 4)
    comparison = cli("compare", baseline.run, resumed["run"])
    assert (comparison.code, comparison.json["divergence"]) == (0, None), comparison.out

    shutil.rmtree(home / "elsewhere")
    assert_a_flip_is_corrupt(cli, *command)


def test_lightning(cli):
    command = ("--", sys.executable, HERE / "with_lightning.py")
    assert make_baseline(cli, *command).last_step == 4
    assert len(list(Path("lightning_logs").rglob("*.ckpt"))) == 2
    assert_matches(cli, *command)
    assert_a_flip_is_corrupt(cli, *command)


def test_accelerate_launch(cli):
    # The `accelerate` command runs this module.
    launcher = (sys.executable, "-m", "accelerate.commands.accelerate_cli")
    command = ("--", *launcher, "launch", "--cpu", "--num_processes=1", HERE / "with_accelerate.py")
    assert make_baseline(cli, *command).last_step == 3
    assert_matches(cli, *command)
    assert_a_flip_is_corrupt(cli, *command)
