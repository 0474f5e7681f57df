import pytest
import torch

from tests.support import SMALL
from trainprint.core.platform import INSTALLED, UNFINISHED, UNLIKE_FIRST_RELEASE, Platform, field_kind
from trainprint.recorder import platform as reader
from trainprint.store.store import Store

TODAY = {INSTALLED: "apex numpy", UNLIKE_FIRST_RELEASE: []}
CRASHED = TODAY | {UNFINISHED: True}


@pytest.mark.parametrize(
    ("one", "other", "changed"),
    [
        (TODAY, TODAY | {"module:fast": "1"}, ["module:fast"]),
        (TODAY, TODAY | {"package:fast": "1", INSTALLED: "apex fast numpy"}, ["package:fast"]),
        (TODAY, TODAY | {"package:apex": "1"}, []),
        (TODAY, TODAY | {"package:carried_by_another": "1"}, []),
        (TODAY, TODAY | {"field_of_a_later_release": "1"}, []),
        (CRASHED | {"data": "1"}, TODAY | {"data": "2", "module:late": "1"}, []),
        (CRASHED | {"module:early": "1"}, TODAY, ["module:early"]),
        (CRASHED | {"script": "1"}, TODAY | {"script": "2"}, ["script"]),
        # The first release kept no notes, and counted the caches of libraries.
        ({"data": "1"}, TODAY | {"data": "2", "package:apex": "1"}, ["data", "package:apex"]),
        ({"data": "1"}, {"data": "2", "package:apex": "1", UNLIKE_FIRST_RELEASE: ["data", "package"]}, []),
        ({"module:built": "1"}, TODAY | {UNLIKE_FIRST_RELEASE: ["module:built"]}, []),
        (TODAY | {"data": "1"}, TODAY | {"data": "2", UNLIKE_FIRST_RELEASE: ["data"]}, ["data"]),
    ],
)
def test_which_differences_make_two_platforms(one, other, changed):
    assert sorted(Platform(one).changes_to(other)) == sorted(Platform(other).changes_to(one)) == changed


def test_every_recorded_field_has_a_kind(cli, script, tmp_path, monkeypatch):
    (tmp_path / "helpers.py").write_text("")
    (tmp_path / "declared.txt").write_text("")
    source = """
        import torch, helpers
        model = torch.nn.Linear(2, 1)
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters()).step()
        raise RuntimeError
    """
    cli("record", "orchestrator=none", f"data.train={tmp_path / 'declared.txt'}", *script(source), "--flag")
    cli("record", *SMALL, "precision=bf16", f"checkpoint.dir={tmp_path / 'saved'}")
    cli("record", *SMALL, f"init_from={next((tmp_path / 'saved').rglob('*.pt'))}")
    names = {name for run in cli("runs").json for name in Store(cli.store).run(run["run"]).platform}
    assert {"module:helpers", "declared_data", "arguments", "checkpoint", UNFINISHED} <= names
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: None)
    assert [name for name in [*names, *reader._cuda_fields()] if field_kind(name) is None] == []
