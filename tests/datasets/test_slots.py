import pytest

from trainprint.core.errors import UsageError
from trainprint.datasets.prepare import DataRequest, content_hash, prepare

LAYOUT = {"label_slot": "click", "sparse_slots": [1, "tags"], "dense_slots": ["price:2"]}
CLEAN = "click:1 price:0.5 price:-2 1:7 tags:3 tags:4 other:x\nclick:0 tags:18446744073709551615\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **layout):
        (tmp_path / "clicks.txt").write_bytes(text.encode(encoding))
        return prepare(DataRequest("slots", tmp_path / "clicks.txt", options=LAYOUT | layout))

    return read


def test_repeats_append_and_absent_slots_are_empty(read):
    assert read(CLEAN).to_pydict() == {
        "split": ["train", "train"],
        "label": [1, 0],
        "ids": [[7, 3, 4], [2**63 - 1]],
        "counts": [[1, 2], [0, 1]],
        "dense": [[0.5, -2.0], [0.0, 0.0]],
    }


def test_spacing_order_and_encoding_do_not_matter(read):
    untidy = "# clicks\n\n" + CLEAN.replace("click:1 price:0.5", "price:5e-1 \t click:1").replace("\n", " \r\n\r\n")
    assert content_hash(read(untidy, "utf-16")) == content_hash(read(CLEAN))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("click:1 tags", "'tags' is not of the form slot:value"),
        ("tags:1", "no 'click' slot"),
        ("click:2", "must be one 0 or 1"),
        ("click:1 click:0", "must be one 0 or 1"),
        ("click:1 1:-4", "takes whole numbers"),
        ("click:1 1:18446744073709551616", "takes whole numbers"),
        ("click:1 price:1", "has 1 values, but is declared with 2"),
        ("click:1 price:1 price:nan", "takes finite numbers"),
        ("click:1 price:1 price:1e39", "takes finite numbers"),
        ("click:1 price:1 price:0,5", "takes finite numbers"),
        pytest.param("click:1" + " 1:1" * 10_001, "the limit is 10,000", id="too many ids"),
    ],
)
def test_a_damaged_line_is_named(read, line, cause):
    with pytest.raises(UsageError, match=f"clicks.txt, line 3: .*{cause}"):
        read(CLEAN + line)


def test_a_declared_slot_that_never_occurs_is_an_error(read):
    with pytest.raises(UsageError, match=r"'prices' is declared in workload.dense_slots.*Did you mean 'price'"):
        read(CLEAN, dense_slots=["prices:2"])


def test_a_malformed_declaration_names_the_option(read):
    with pytest.raises(UsageError, match=r"workload\.dense_slots"):
        read(CLEAN, dense_slots=["price"])
