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
    "text",
    ["", ",", "a;b", "a[", "a]", "a[[1]]", "a[2-1]", "a[x]", "a[1-999999999]", "a[1-999][1-999]", "a\x1b", "/no/file"],
)
def test_a_bad_list_is_refused(text):
    with pytest.raises(UsageError):
        read_nodes(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        "gpu01\nNodeName=DEFAULT CPUs=8\nnodename=gpu[02-03] CPUs=8 Reason='new rack' Features=a,b\n",
        "gpu01:8\ngpu02:8:ifhn=10.0.0.2\ngpu03:4 binding=user:0\n",
        "\"gpu01\"\n'gpu02',\n\u201cgpu03\u201d\n",
        "gpu01;gpu02; gpu03;\n",
        "NODELIST\r\ngpu[01-02, 03]\r\n",
        "gpu01 slots = 8 max_slots=8\ngpu02 slots=8,gpu03 slots=8\n",
    ],
)
def test_a_host_file_is_read_whole(tmp_path, content, encoding):
    (tmp_path / "hosts").write_bytes(content.encode(encoding))
    assert read_nodes(f"@{tmp_path}/hosts") == ["gpu01", "gpu02", "gpu03"]


@pytest.mark.parametrize(
    "line",
    [
        "PARTITION AVAIL TIMELIMIT NODES STATE NODELIST",
        "batch* up infinite 2 idle gpu[02-03]",
        "PartitionName=batch Nodes=gpu[02-03]",
        "gpu02 NodeName=gpu03",
        "NodeName=gpu02 NodeName=gpu03",
        "NodeName=gpu02, gpu03 CPUs=8",
        "NodeName=",
        "Include /etc/slurm/nodes.conf",
        "gpu02 8",
        "root@gpu02",
        "gpu[02-03",
        "[workers]",
        "ALL",
    ],
)
def test_a_line_that_is_not_understood_is_refused_by_its_number(tmp_path, line):
    (tmp_path / "hosts").write_text(f"gpu01\n\n{line}\n")
    with pytest.raises(UsageError, match="hosts, line 3: "):
        read_nodes(f"@{tmp_path}/hosts")
