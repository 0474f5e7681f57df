import os

import pytest

from trainprint.recorder.sources import Sources


def data_field(*paths):
    sources = Sources()
    sources.add_data(map(str, paths))
    return sources.describe()["data"]


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("torchinductor_me/fxgraph/entry", False),
        (".triton/cache/entry", False),
        (".cache/matplotlib/fontlist-v390.json", False),
        ("kernels/entry", False),
        ("kernels-data/entry", True),
    ],
)
def test_a_tools_cache_is_not_data(tmp_path, monkeypatch, name, counts):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    data, other = tmp_path / "train.txt", tmp_path / name
    other.parent.mkdir(parents=True)
    for path in (data, other):
        path.write_text(path.name)
        os.utime(path, (1e9, 1e9))
    assert (data_field(data, other) != data_field(data)) == counts
