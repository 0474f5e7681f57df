import html
import json
import re

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from trainprint.superbench.markup import table_lines

NODES = {
    "good": {"a/bw": 10, "a/hot": 8, "a/deterministic_loss": 0.1},
    "slow": {"a/bw": 8, "a/hot": 91.256, "a/deterministic_loss": 0.10000000000000002},
}
RULES = {
    "slow": {"function": "variance", "criteria": "lambda x:x<=-0.1 or x>=1", "metrics": "a/bw"},
    "hot": {"function": "value", "criteria": "lambda x:x>=85", "metrics": ["a/hot", "a/deterministic"]},
}
AWKWARD = [
    "=1+1",
    "{=1+1}",
    "<b>x</b>",
    "<r><t>x</t></r>",
    "a|b",
    "[x](y)",
    "**x** _y_ `z`",
    "http://localhost/",
    "&lt;",
]


def diagnose(result, file_format, *flags, nodes=NODES):
    return result("diagnosis", nodes, RULES, *flags, baseline={"a/bw": 10}, file_format=file_format)


def cells_of(markup, file_format):
    """Each row's cells as a reader sees them. Fails on a cell that holds an element."""
    page = MarkdownIt().enable(["table", "strikethrough"]).render(markup) if file_format == "md" else markup
    rows = [re.findall(r"<t[dh]>(.*?)</t[dh]>", row) for row in page.split("<tr>")[1:]]
    assert not any("<" in cell for row in rows for cell in row)
    return [[html.unescape(cell) for cell in row] for row in rows]


@pytest.mark.parametrize("file_format", ["md", "html"])
def test_tables_show_percentages_only_for_variances(result, file_format):
    header, row = cells_of(diagnose(result, file_format).text, file_format)
    assert header == ["index", "Category", "Defective Details", "a/bw", "a/deterministic_loss", "a/hot"]
    assert row[:2] + row[3:] == ["slow", "Hot,Slow", "-20.0%", "0.10000000000000002", "91.26"]
    unrounded = cells_of(diagnose(result, file_format, "--decimal-place-value", "0").text, file_format)
    assert unrounded[1][3::2] == ["-20.0%", "91.256"]
    everything = cells_of(diagnose(result, file_format, "--output-all").text, file_format)
    assert everything[1] == ["good", "True", "0", "N/A", "N/A", "10", "8.0", "0.1"]


def test_jsonl_keeps_the_column_names_and_ends_with_the_node(result):
    record = json.loads(diagnose(result, "jsonl").text)
    assert list(record) == ["Category", "Defective Details", "a/bw", "a/deterministic_loss", "a/hot", "index"]
    assert (record["a/bw"], record["index"]) == (-0.2, "slow")


def test_with_no_node_rejected_files_are_empty_or_end_in_the_verdict(result):
    nodes = {"good": NODES["good"] | {"diagnosis/accept": 0, "b/big": float("inf")}}
    assert [diagnose(result, name, nodes=nodes).text for name in ("jsonl", "md", "html")] == [""] * 3
    done = diagnose(result, "json", "--output-all", nodes=nodes)
    assert list(done.data[0].items())[-5:-3] == [("b/big", "inf"), ("diagnosis/accept", True)]
    assert "diagnosis/accept is left out" in done.err


def test_workbook_marks_violations_and_keeps_fingerprints_whole(result):
    done = diagnose(result, "excel")
    book = openpyxl.load_workbook(done.path)
    assert (done.path.name, book.sheetnames) == ("diagnosis_summary.xlsx", ["Raw Data", "Not Accept"])
    assert list(book["Raw Data"].values)[1:] == [("good", 10, 8, 0.1), ("slow", 8, 91.256, "0.10000000000000002")]
    node, _, _, bandwidth, loss, heat = book["Not Accept"][2]
    assert (node.value, bandwidth.value, bandwidth.number_format) == ("slow", -0.2, "0.00%")
    assert [cell.fill.fill_type for cell in (bandwidth, loss, heat)] == ["solid", None, "solid"]


def test_summary_as_workbook_and_html(result):
    rules = {"<i>": {"statistics": ["min", "max"], "metrics": "a/bw"}, "no": {"statistics": "min", "metrics": "b/t"}}
    sheet = openpyxl.load_workbook(result("summary", NODES, rules, file_format="excel").path)["Summary"]
    assert list(sheet.values) == [("<I>", "a/bw", "min", 8), (None, "a/bw", "max", 10), ("No", None, "min", None)]
    assert str(sheet.merged_cells) == "A1:A2"
    page = result("summary", NODES, rules, file_format="html").text
    assert page.startswith("<h2>&lt;I&gt;</h2>")
    assert cells_of(page, "html")[1] == ["a/bw", "min", "8.0"]


@pytest.mark.parametrize("file_format", ["md", "html", "excel"])
def test_names_stay_text(result, file_format):
    nodes = {name: NODES["slow"] | dict.fromkeys(AWKWARD, 1) for name in AWKWARD}
    done = diagnose(result, file_format, "--output-all", nodes=nodes)
    if file_format == "excel":
        sheet = openpyxl.load_workbook(done.path)["Not Accept"]
        assert not any(cell.data_type == "f" or cell.hyperlink for row in sheet for cell in row)
        rows = [[str(value).strip() for value in row] for row in sheet.values]
    else:
        rows = cells_of(done.text, file_format)
    assert [row[0] for row in rows[1:]] == rows[0][-len(AWKWARD) :] == AWKWARD


def test_control_codes_never_reach_the_terminal_or_break_a_row(result):
    done = diagnose(result, "md", nodes={"a\x1b[2J\nb\ud800": NODES["slow"]})
    assert cells_of(done.text, "md")[1][0] == r"a\x1b[2J\nb\ud800"
    assert "\x1b" not in done.out


@given(st.lists(st.text("a1_*`|\\[]()<>&#~$!:/. é", max_size=12).map(str.strip), min_size=30, max_size=30))
def test_any_text_survives_markdown(texts):
    rows = [[text] for text in texts]
    assert cells_of("".join(table_lines(["name"], rows, "md")), "md")[1:] == rows
