import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainprint.core.errors import UsageError
from trainprint.fleet.hostlist import expand, fold, read_nodes


def test_lists_and_host_files(tmp_path):
    assert expand("gpu[09-10,7], r[1-2]n[1-2] gpu7") == ["gpu09", "gpu10", "gpu7", "r1n1", "r1n2", "r2n1", "r2n2"]
    (tmp_path / "hosts").write_text("a slots=8\r\n# b\nc[1-2]  # new\n")
    assert read_nodes(str(tmp_path / "hosts")) == read_nodes(f"@{tmp_path}/hosts") == ["a", "c1", "c2"]
    assert fold(["gpu01", "gpu02", "gpu04", "login"]) == "gpu[01-02,04],login"


@given(st.sets(st.from_regex(r"[ab-]{1,2}[0-9]{0,3}", fullmatch=True), min_size=1))
def test_folding_loses_nothing(nodes):
    assert sorted(expand(fold(nodes))) == sorted(nodes)


@pytest.mark.parametrize(
    "text", ["", ",", "a[", "a]", "a[[1]]", "a[2-1]", "a[x]", "a[1-999999999]", "a[1-999][1-999]", "a\x1b", "/no/file"]
)
def test_a_bad_list_is_refused(text):
    with pytest.raises(UsageError):
        read_nodes(text)
