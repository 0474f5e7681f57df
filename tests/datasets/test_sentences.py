import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainprint.core.errors import UsageError
from trainprint.datasets import files
from trainprint.datasets.prepare import DataRequest, content_hash, describe, prepare
from trainprint.datasets.sentences import tokenize

ROWS = [("The cat sat, purring.", 1), ("Sat cat; the café", 0), ('"Stop" he said.', 1), ("It won't do", 0)]
RECORDS = [{"idx": index, "Sentence": text, "label": label} for index, (text, label) in enumerate(ROWS)]


def lines(template):
    return "".join(template.format(text=text, label=label) + "\n" for text, label in ROWS)


def spreadsheet(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def parquet(records):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), out)
    return out.getvalue()


BODY = lines("{text}\t{label}")
CLEAN = "sentence\tlabel\n" + BODY


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def write(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    def read(content, evaluation=None, name="train.txt", **columns):
        held_out = evaluation and write("eval.txt", evaluation)
        return prepare(DataRequest("sentences", write(name, content), held_out, options={"seq_len": 5}, **columns))

    return read


def test_words_and_classes_are_numbered_from_the_training_set(read):
    table = read("text,label\nb a b,Pos\nc a c a c a c,neg\n", "text,label\na new b,POS\n")
    assert table.to_pydict() == {
        "split": ["train", "train", "eval"],
        "label": [1, 0, 1],
        "tokens": [[2, 3, 2, 0, 0], [4, 3, 4, 3, 4], [3, 1, 2, 0, 0]],
        "length": [3, 5, 3],
    }
    assert (describe(table).labels, describe(table).vocabulary_size) == (["neg", "pos"], 5)


def test_unicode_normal_forms_make_one_class_and_one_column_name(read):
    composed, separate = "caf\u00e9", "cafe\u0301"
    train = f"text,{separate}\na b,{composed}\nc d,tea\ne f,{separate.upper()}\n"
    table = read(train, f"text,{composed}\na b,{separate}\n", label_column=composed)
    assert (table["label"].to_pylist(), describe(table).labels) == ([0, 1, 0, 0], [composed, "tea"])


@pytest.mark.parametrize(("summer", "numbers"), [("\u00e9t\u00e9", [1, 0]), ("e\u0301te\u0301", [0, 1])])
def test_a_file_in_one_normal_form_keeps_its_class_numbers(read, summer, numbers):
    """The numbers are part of the data's hash, which stored baselines hold."""
    assert read(f"text,label\na b,{summer}\nc d,hiver\n")["label"].to_pylist() == numbers


def test_tokens():
    expected = ["I", "ca", "n't", "re-read", "Zoë", "'s", "book", "!"]
    assert tokenize("I can\u2019t re-read \u201cZoe\u0308's\u201d book!", 32) == expected


SAVED_FORMS = {
    "no header": BODY,
    "CoLA": lines("gj04\t{label}\t\t{text}"),
    "label first": lines("{label}\t{text}"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "header case": " SENTENCE \tLabel\n" + BODY,
    "header in another language": "Satz\tKlasse\n" + BODY,
    "repeated header": CLEAN + "sentence\tlabel\n",
    "blank rows": "\n" + CLEAN.replace("\n", "\n\t\n\n"),
    "title": "Corpus, second draft\t\n\nExported\tMonday\n" + CLEAN,
    "title and no header": "My corpus\n" + lines("gj04\t{label}\t\t{text}"),
    "trailing delimiters": CLEAN.replace("\n", "\t\t\n"),
    "stray quotes": CLEAN.replace("The cat", '"The cat').replace("t do", 't do"'),
    "commas": spreadsheet([("sentence", "label"), *ROWS]),
    "semicolons": spreadsheet(ROWS, delimiter=";"),
    "declared delimiter": "sep=;\n" + spreadsheet(ROWS, delimiter=";"),
    "all quoted": spreadsheet(ROWS, quoting=csv.QUOTE_ALL),
    "line break in a cell": spreadsheet((text.replace(" ", "\n", 1), label) for text, label in ROWS),
    "decimal labels": lines("{text}\t{label}.0"),
    "labels as NumPy writes them": lines("{text}\t{label:.18e}"),
    "word labels": CLEAN.replace("\t1", "\tTRUE").replace("\t0", "\tfalse"),
    "JSON Lines": "\n\n".join(map(json.dumps, RECORDS)),
    "JSON array": json.dumps(RECORDS, indent=2),
    "Parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, form):
    assert content_hash(read(SAVED_FORMS[form])) == content_hash(read(CLEAN))


@given(
    st.lists(st.text('ab ,;|"\t\né', max_size=12).map("w{}".format), min_size=2, max_size=8),
    st.sampled_from("\t,;"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_a_csv_writer_writes_reads_as_json_does(read, texts, delimiter, encoding):
    rows = [(text, index % 2) for index, text in enumerate(texts)]
    as_json = "\n".join(json.dumps({"text": text, "label": label}) for text, label in rows)
    as_csv = spreadsheet([("text", "label"), *rows], delimiter=delimiter).encode(encoding)
    assert read(as_csv) == read(as_json)


@given(st.text('ab01.,;"\t\n {}[]:', max_size=60))
def test_any_text_is_read_or_refused_by_name(read, text):
    try:
        assert read(text).num_rows >= 2
    except UsageError as error:
        assert "train.txt" in str(error)


@pytest.mark.parametrize("columns", [("Question", "stars"), (3, 1)])
def test_columns_are_chosen_by_name_or_position(read, columns):
    content = "stars\tanswer\tquestion\n" + lines("{label}\tno idea\t{text}")
    chosen = read(content, text_column=columns[0], label_column=columns[1])
    assert content_hash(chosen) == content_hash(read(CLEAN))


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("", {}, "is empty"),
        ("sentence\tlabel\n", {}, "a header and no rows"),
        ("one sentence\nand another\n", {}, "line 1: expected a sentence and a label"),
        (CLEAN + "No label here\n", {}, "line 6: no label in column 2"),
        (CLEAN + "Unknown\tNaN\n", {}, "line 6: no label"),
        (CLEAN + "\t1\n", {}, "line 6: no sentence"),
        (CLEAN + '"""" \t1\n', {}, "line 6: the sentence has no words"),
        (CLEAN + "Hm\tmaybe\n", {}, "line 6: the label is 'maybe', but the other labels are whole numbers"),
        ("It starts badly.\tmaybe\n" + BODY, {}, "line 1: the label is 'maybe'"),
        (CLEAN + "Hm\t0.5\n", {}, "line 6: the label '0.5' is a fraction"),
        ('text,label\n"a\nb",1\nc,0\nd, e,1\n', {}, "line 5: 3 cells where 2 are expected"),
        ('text,label\n"a,1\nb,0\nc",1\nd,0\n', {}, "line 2: a quote opens here and closes on line 4"),
        ("Lost its label.\n" + BODY, {}, "line 1: this could be a title or half a sample"),
        ("Satz\tKlasse\na b\tja\nc d\tnein\n", {}, "line 1: this could be a header or a sample"),
        (lines("{text}\t{text}\t{label}"), {}, "could be 1 or 2. Set data.text_column"),
        (lines("{text}\t{label}\t{label}"), {}, "could be 2 or 3. Set data.label_column"),
        (CLEAN + "Total\t2\n", {}, "line 6: 'Total' looks like a spreadsheet's sum"),
        ("".join(f"{row}\ta b\n" for row in range(30)), {}, "a label of its own"),
        ("a b\t1\nc d\t1\n", {}, "every label is '1'"),
        (CLEAN.encode("cp1252"), {}, "line 3: this is not UTF-8"),
        (b"\xef\xbb\xbfa\n\xe9", {}, "line 2: this is not UTF-8"),
        (b"PK\x03\x04\x14\x00...", {}, "A workbook must be exported"),
        (parquet(RECORDS)[:-9], {}, "not a readable Parquet file"),
        (parquet([*RECORDS, {"Sentence": "a"}]), {}, "row 5: no label"),
        ('{"text": "a", "label": 1}\n{"text": "b", "lab', {}, "line 2: not valid JSON"),
        ('{"text": "a", "label": 1}\n\n7', {}, "line 3: expected a JSON object"),
        pytest.param('{"text": ' + "[" * 100_000, {}, "line 1: .*JSON", id="deep nesting"),
        (CLEAN, {"text_column": "sentense"}, "no column 'sentense'.*Did you mean 'sentence'"),
        (CLEAN, {"label_column": 0}, "has columns 1 to 2"),
        (CLEAN, {"text_column": 2}, "both mean column 2"),
        (CLEAN, {"evaluation": "a b\t0\nc d\t2\n"}, "eval.txt, line 2: the label '2' is not in the training set"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_line_and_cause(read, content, settings, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read(content, **settings)
    assert ".txt" in str(refusal.value)


def test_a_file_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    with pytest.raises(UsageError, match="the limit is 10"):
        read(CLEAN)
