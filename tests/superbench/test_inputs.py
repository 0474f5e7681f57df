import json
from pathlib import Path

import pytest

from trainprint.core import files
from trainprint.superbench import selection, table

ROWS = [{"a/t": 1.5, "a/n": 3, "host": "é", "node": "good"}, {"a/t": 9.5, "a/n": 3, "host": "x", "node": "bad"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
RULES = """\
superbench:
  rules:
    high:
      function: variance
      criteria: 'lambda x: x > 1'
      categories: High
      metrics: a/
"""
BASELINE = '{\n"a/t": 1.5,\n"a/n": 3\n}'


def diagnose(result, data=LINES, rules=RULES, baseline=BASELINE, flags=()):
    return result("diagnosis", data, rules, "--output-all", *flags, baseline=baseline)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", "\n\n"])
def test_encodings_and_line_ends_change_nothing(result, encoding, newline):
    saved = [text.replace("\n", newline).encode(encoding) for text in (LINES, RULES, BASELINE)]
    assert diagnose(result, *saved).data == diagnose(result).data


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(ROWS, indent=2),
        json.dumps([{key: f" {value}" if "/" in key else value for key, value in row.items()} for row in ROWS]),
        "".join(json.dumps(row, indent=4) for row in ROWS),
        LINES.replace("}\n", "},\n\ufeff"),
    ],
)
def test_other_spellings_of_the_data_change_nothing(result, data, monkeypatch):
    clean = diagnose(result)
    monkeypatch.setattr(files, "CHUNK_CHARACTERS", 90)
    assert diagnose(result, data).data == clean.data
    assert clean.data[0]["host"] == "é"


def test_rules_pasted_from_a_web_page_work(result):
    pasted = RULES.replace(" ", "\N{NO-BREAK SPACE}").replace("variance", "Variance")
    assert diagnose(result, rules=pasted).data == diagnose(result).data


def test_anchors_and_merges_work(result):
    rules = "superbench:\n  var: [&v {function: variance, categories: Other}]\n  rules:\n    high:\n      <<: *v\n"
    assert diagnose(result, rules=rules + RULES.split("variance\n")[1]).data == diagnose(result).data


def test_several_files_join_a_nodes_metrics_and_keep_its_reruns_apart(result):
    Path("more.jsonl").write_text('{"a/n": 3, "node": "n"}')
    Path("again.jsonl").write_text('{"a/n": 3, "node": "n"}')
    done = diagnose(result, '{"a/t": 1.5, "node": "n"}', flags=["-d", "more.jsonl", "again.jsonl"])
    assert [row["diagnosis/issue_details"] for row in done.data] == ["N/A", "a/t_miss"]


ALIASES = "a0: &a0 [x, x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
MULTI = RULES.replace("variance", "multi_rules").replace("x > 1", 'x["later"] > 1')


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("data", "\n", "data.jsonl holds no results"),
        ("data", LINES[:-9], "data.jsonl, line 2: not valid JSON"),
        ("data", LINES.replace("}\n", "\n", 1), "data.jsonl, line 1: not valid JSON"),
        ("data", "[" + LINES, "line 3: the array is never closed"),
        ("data", "node,a/t\n", "line 1: expected a JSON object"),
        ("data", LINES.encode("cp1252"), "line 1: this is not UTF-8"),
        ("data", LINES.encode("utf-16")[:-1], "damaged or cut short"),
        ("data", LINES + '{"a/t": 1}', "line 3: each object needs one 'node'"),
        ("data", LINES + '{"node": null}', "line 3: 'node' must be"),
        ("data", LINES + '{"a/t": 9, "a/t": 1, "node": "n"}', "line 3: 'a/t' is given twice"),
        ("data", LINES.replace("9.5", '"9,5"'), "line 2: a/t is '9,5', not a number"),
        ("data", LINES.replace("9.5", "[9.5]"), "line 2: a/t is '[...]', not a number"),
        ("data", LINES.replace("9.5", "[" * 100_000), "line 2: values are nested"),
        ("data", LINES.replace("9.5", "9" * 5000), "line 2: a number has thousands"),
        ("data", LINES.replace("bad", "n" * 1001), "longer than 1,000"),
        ("data", '{"a/deterministic_hash": 9007199254740993, "node": "n"}', "too large an integer"),
        ("baseline", BASELINE.replace("3", '"three"'), "baseline.json, line 3: a/n is 'three'"),
        ("baseline", BASELINE.replace("a/n", "a/t"), "line 3: a/t is given twice"),
        ("baseline", LINES, "must hold one JSON object"),
        ("rules", "", "holds no rules"),
        ("rules", "superbench: {rule: 1}", "has no 'rules'. Is it misspelt as 'rule'?"),
        ("rules", RULES.replace("'", ""), "line 5: not valid YAML"),
        ("rules", RULES.replace("'", ""), "needs quotes"),
        ("rules", RULES.replace("criteria", "comment"), "has no 'criteria'.\n"),
        ("rules", RULES.replace("x > 1", "open(x)"), "line 5: rule 'high': 'criteria' is refused: the call of 'open'"),
        ("rules", RULES.replace("x > 1", "x + 1"), "not give True or False"),
        ("rules", RULES.replace("variance", "varience"), "Did you mean 'variance'?"),
        ("rules", RULES.replace("High", "[High]"), "line 6: rule 'high': 'categories' must be a single string"),
        ("rules", RULES + "      store: maybe", "must be true or false"),
        ("rules", RULES + RULES.partition("rules:\n")[2], "line 8: 'high' is given twice"),
        ("rules", MULTI, "'later', which is not an earlier rule"),
        ("rules", RULES.replace("a/", "a/("), "line 7: rule 'high': 'a/(' is not a valid regular expression"),
        ("rules", RULES.replace("a/", "a/(t{999}){999}"), "too many counted repeats"),
        ("rules", ALIASES + RULES, "once its aliases are expanded"),
        ("rules", "a: &a [*a]", "refers to itself"),
        ("rules", "[" * 40 + "]" * 40, "nested more than 32"),
        ("rules", "#" * (1 << 22) + "\n", "longer than the limit"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(result, file, content, cause):
    done = diagnose(result, **{file: content})
    assert (done.code, done.path) == (2, None)
    assert cause in done.err


@pytest.mark.parametrize(
    ("command", "rule", "cause"),
    [
        ("summary", {"statistics": "p100"}, "p1 to p99"),
        ("summary", {"statistics": "mean", "aggregate": "a/t"}, "with a (group)"),
        ("generate-baseline", {}, "has no 'statistics'"),
    ],
)
def test_bad_summary_rules_exit_2(result, command, rule, cause):
    done = result(command, LINES, {"r": {"metrics": "a/", **rule}})
    assert (done.code, done.path) == (2, None)
    assert cause in done.err


def test_a_runaway_expression_is_stopped(result, monkeypatch):
    monkeypatch.setattr(selection, "_MAX_SECONDS_PER_MATCH", 0.05)
    done = diagnose(result, {"n": {"a/" + "t" * 80 + "!": 1}}, RULES.replace("a/", "a/(t|tt)+$"))
    assert done.code == 2 and "takes too long" in done.err


def test_a_table_beyond_its_limit_is_refused(result, monkeypatch):
    monkeypatch.setattr(table, "_MAX_CELLS", 5)
    assert "line 2: beyond the limit" in diagnose(result).err


def test_a_misspelt_optional_key_is_pointed_out(result):
    assert "'stor' is ignored. Did you mean 'store'?" in diagnose(result, rules=RULES + "      stor: true").err


def test_absent_files_and_unwritable_folders_exit_2(result):
    for flags, cause in ((["-d", "absent"], "Cannot read absent"), (["--output-dir", "rules.yaml"], "Cannot write")):
        done = diagnose(result, flags=flags)
        assert done.code == 2 and cause in done.err
