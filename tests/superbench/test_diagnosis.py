import json

import pytest


def rule(function, test, metrics="a/", **more):
    return {"function": function, "criteria": f"lambda x:{test}", "metrics": metrics, **more}


def combined(test):
    return {"function": "multi_rules", "criteria": f"lambda label:{test}"}


@pytest.mark.parametrize("gap", [{}, {"a/t": None}, {"a/t": float("nan")}, {"a/t": "N/A"}])
@pytest.mark.parametrize("function", ["value", "variance"])
def test_a_missing_value_rejects_unless_allowed(result, gap, function):
    arguments = ("diagnosis", {"good": {"a/t": 1}, "gap": gap}, {"r": rule(function, "x>5")})
    strict = result(*arguments, baseline={"a/t": 1})
    assert (strict.code, strict.details) == (1, {"gap": "a/t_miss"})
    assert "REJECTED" in strict.out and "gap" in strict.out
    lenient = result(*arguments, "--allow-missing", baseline={"a/t": 1})
    assert (lenient.code, lenient.text) == (0, "[]")
    assert "ACCEPTED" in lenient.out


def test_patterns_that_select_nothing_warn_and_under_failure_check_reject(result):
    nodes = {"n": {"a/time": 1, "a/other": 1, "b:tag/time": 9}}
    done = result("diagnosis", nodes, {"r": rule("value", "x>5", ["a/other", "a/tiem", "b/time", "time"])})
    assert done.code == 0
    assert "line 9: rule 'r': 'a/tiem' selects no metric. Nearest metrics: a/time" in done.err
    assert "'b/time' selects no" in done.err and "'time' is dropped" in done.err
    done = result("diagnosis", nodes, {"r": rule("failure_check", "x>5", ["a/other", "c/return_code"])})
    assert (done.code, done.details, done.data[0]["diagnosis/category"]) == (1, {"n": "c/return_code_miss"}, "R")
    done = result("diagnosis", nodes, {"r": rule("value", "x>5", "a/tiem")})
    assert (done.code, done.path) == (2, None)
    assert "No rule selects" in done.err and "a/time" in done.err


def test_zero_and_negative_baselines(result):
    nodes = {"same": {"a/zero": 0, "a/minus": -10}, "off": {"a/zero": -1, "a/minus": -12}}
    done = result("diagnosis", nodes, {"r": rule("variance", "x<0")}, baseline={"a/zero": 0, "a/minus": "-1e1"})
    assert done.details == {
        "off": "a/minus(B/L: -10.0000 VAL: -12.0000 VAR: -20.00% Rule:lambda x:x<0),"
        "a/zero(B/L: 0.0000 VAL: -1.0000 VAR: -inf% Rule:lambda x:x<0)"
    }


def test_baseline_lookup_falls_back_to_the_rankless_name_or_the_benchmark(result):
    nodes = {"n": {"a:1/t1:1": 2, "a/t": 3}}
    done = result("diagnosis", nodes, {"r": rule("variance", "x>0", "a:*.*/t")}, baseline={"a:1/t1": 1, "a": 1})
    assert (done.data[0]["a:1/t1:1"], done.data[0]["a/t"]) == (1, 2)


def test_an_absent_baseline_is_neither_a_pass_nor_a_rejection(result):
    arguments = ("diagnosis", {"n": {"a/t": 1, "a/new": 1}}, {"r": rule("variance", "x>0")})
    done = result(*arguments, "--exit-zero", baseline={"a/t": 1, "a/new": "nan", "a/gone": 1})
    assert (done.code, done.details) == (3, {"n": "a/new_no_baseline"})
    assert "INCONCLUSIVE" in done.out and "a/gone, which no node reports" in done.err
    assert result(*arguments, baseline={"a/t": 0.5}).code == 1
    assert result(*arguments, "--allow-missing", baseline={"a/t": 1}).code == 0
    done = result(*arguments)
    assert done.code == 2 and "--baseline-file" in done.err


def test_a_value_just_past_its_limit_is_not_printed_as_the_limit(result):
    assert "VAL: 85.00001 " in result("diagnosis", {"n": {"a/t": 85.00001}}, {"r": rule("value", "x>85")}).details["n"]


def test_stored_counts_and_values_feed_multi_rules(result):
    rules = {
        "slow": rule("value", "x<5", store=True),
        "all": {"store": True, "metrics": "a/"},
        "twice": combined('True if label["slow"]>=2 else False'),
        "uneven": combined('min(label["all"].values())/max(label["all"].values())<0.2'),
    }
    values = {"once": (4, 9), "twice": (4, 4), "uneven": (6, 60), "zero": (0, 0), "gap": (6, None)}
    done = result("diagnosis", {node: {"a/p": p, "a/q": q} for node, (p, q) in values.items()}, rules)
    assert [(row["index"], row["diagnosis/category"]) for row in done.data] == [
        ("uneven", "Uneven"),
        ("twice", "Twice"),
        ("zero", "RuleError,Twice"),
        ("gap", "FailedTest"),
    ]
    assert done.details["twice"].startswith("a/p(VAL: 4.0000 Rule:lambda x:x<5),a/q(")
    assert done.details["twice"].endswith(f"twice:{rules['twice']['criteria']}")


def test_a_criteria_without_an_answer_is_never_a_pass(result):
    nodes, stored = {"n": {"a/t": 0}}, {"s": rule("value", "x>0", store=True)}
    for rules in ({"r": rule("value", "1/x>2")}, stored | {"m": combined('label["s"]')}):
        done = result("diagnosis", nodes, rules)
        assert (done.code, done.data[0]["diagnosis/category"]) == (3, "RuleError")
    assert "Only rules with 'store: true'" in result("diagnosis", nodes, stored).err


def test_a_node_is_as_bad_as_its_worst_run(result):
    runs = '{"a/t": 9, "node": "n"}\n{"a/t": 1, "node": "n"}\n{"a/t": 1, "node": "m"}'
    done = result("diagnosis", runs, {"r": rule("value", "max(x,0)>5")}, "--output-all", "--json")
    assert [(row["index"], row["diagnosis/issue_num"]) for row in done.data] == [("n", 1), ("n", 0), ("m", 0)]
    document = json.loads(done.out)
    assert (done.code, document["verdict"]) == (1, "rejected")
    assert [(node["node"], node["verdict"]) for node in document["nodes"]] == [("n", "rejected"), ("m", "accepted")]


@pytest.mark.parametrize("infinity", [float("inf"), "Infinity"])
@pytest.mark.parametrize("flags", [[], ["--allow-missing"]])
def test_an_infinite_value_is_never_accepted(result, infinity, flags):
    nodes = {"good": {"a/t": 1}, "odd": {"a/t": infinity}}
    stored = {"s": {"store": True, "metrics": "a/"}, "m": combined('min(label["s"].values())<0')}
    for rules in ({"r": rule("variance", "x<-0.05")}, {"r": rule("value", "x<0")}, stored):
        done = result("diagnosis", nodes, rules, *flags, baseline={"a/t": 1})
        assert (done.code, done.details) == (3, {"odd": "a/t(VAL: inf)"})
    assert result("diagnosis", nodes, {"r": rule("value", "x>5")}, *flags).code == 1


def test_the_verdict_line_names_what_selected_nothing(result):
    nodes, sound = {"n": {"a/t": 1}}, {"r": rule("value", "x>5")}
    assert "Not checked" not in result("diagnosis", nodes, sound).out
    rules = sound | {"idle": rule("value", "x>5", "b/t"), "half": rule("value", "x>5", ["a/t", "a/u"])}
    verdict_line = result("diagnosis", nodes, rules).out.splitlines()[0]
    assert verdict_line.startswith("ACCEPTED") and verdict_line.endswith("rule 'idle', 'a/u' in rule 'half'.")


def test_allow_missing_is_suggested_only_where_it_would_help(result):
    nodes = {"good": {"a/p": 1, "a/q": 1}, "gap": {"a/p": 1}, "bad": {"a/p": 9}}
    done = result("diagnosis", nodes, {"r": rule("value", "x>5")})
    assert "only for missing metrics: gap. If that is expected, add --allow-missing" in done.out
    assert "--allow-missing" not in result("diagnosis", nodes, {"r": rule("failure_check", "x>5")}).out
