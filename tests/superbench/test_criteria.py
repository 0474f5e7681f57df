import random

import numpy as np
import pytest

from tests.superbench.criteria_grammar import check_against_python, check_damaged_text
from trainprint.superbench import criteria as criteria_module
from trainprint.superbench.criteria import Criteria, CriteriaError


def test_accepted_grammar_gives_pythons_answers():
    draw = random.Random(0)
    for _ in range(1500):
        check_against_python(draw)


def test_damaged_text_is_refused_or_answered_as_python_does():
    draw = random.Random(1)
    assert 20 < sum(check_damaged_text(draw) for _ in range(1500)) < 1000


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("__import__('math')", "the call of '__import__'"),
        ("round(x) > 1", "the call of 'round'"),
        ("x.__class__", "the attribute '__class__'"),
        ("y > 1", "the name 'y'"),
        ("any(v for v in x)", "generator expression"),
        ("f'{x}' == ''", "f-string"),
        ("max(x, 1, key=abs) > 1", "keyword argument"),
        ("(x > 1) & (x < 2)", "write 'and'"),
        ("1 << 9 > x", "LShift"),
        ("x > (1", "not valid Python"),
        ("-" * 200 + "x > 0", "nested more than 100"),
        ("max(" + "x," * 600 + ") > 0", "more than 500 terms"),
        ("x > 0" + " " * 4000, "longer than 4,000"),
    ],
    ids=lambda text: text[:24],
)
def test_the_rest_is_refused_by_name(body, cause):
    with pytest.raises(CriteriaError, match=cause):
        Criteria(f"lambda x: {body}")


@pytest.mark.parametrize("text", ["x > 1", "lambda: True", "lambda x, y: x > y", "lambda x=abs: x", "lambda abs: abs"])
def test_only_a_lambda_of_one_argument_is_taken(text):
    with pytest.raises(CriteriaError, match="lambda of one argument"):
        Criteria(text)


@pytest.mark.parametrize("body", ["9**9**9 > x", "len([x] * 10**10) > 1", "len('%9999999999d' % 1) > 1", "x + 1"])
def test_costly_or_truthless_steps_have_no_answer(body):
    with pytest.raises(CriteriaError):
        Criteria(f"lambda x: {body}").holds(1.0)


def test_steps_are_bounded_and_usual_criteria_take_none(monkeypatch):
    monkeypatch.setattr(criteria_module, "_MAX_STEPS", 100)
    values = np.arange(100.0)
    assert Criteria("lambda x: abs(x / 2) > 40 or x < -1").judge(values)[0].sum() == 19
    with pytest.raises(CriteriaError, match="steps"):
        Criteria("lambda x: x % 2 == 0").judge(values)
