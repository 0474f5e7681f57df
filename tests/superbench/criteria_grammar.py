"""Random criteria, held to Python. `python -m tests.superbench.criteria_grammar N` fuzzes for N rounds."""

import random
import sys
import warnings
from contextlib import suppress

import numpy as np

from trainprint.superbench.criteria import Criteria, CriteriaError

VALUES = [0.0, -0.0, 1.0, -1.0, 2.0, 0.05, -0.05, 0.1, 85.0, 2.0**53, 1e308, 5e-324, float("inf"), float("-inf")]
STORED = {"a": 0, "b": 3, "m": {"p/q": 1.5, "p/r": -2.0}, "empty": {}}
_CONSTANTS = ["0", "1", "2", "85", "0.05", "0.1", "1e308", "True", "9007199254740992", "9007199254740993"]
_STORED_ATOMS = ['x["a"]', 'x["b"]', 'x["m"]["p/q"]', 'x["m"]["gone"]', 'len(x["m"])'] + [
    f'{function}(x["{rule}"].values())' for function in ("min", "max", "sum", "any", "all") for rule in ("m", "empty")
]
_NUMBERS = ["-{n}", "+{n}", "abs({n})", "min({n}, {n})", "max([{n}, {n}])", "sum(({n}, {n}))", "({n} or {n})", "{t}"]
_NUMBERS += ["({n} if {t} else {n})", "(abs({n}) ** 0.5)", "({n} ** 2)", "({n} ** -1)", "[{n}, {n}][{t}]"]
_NUMBERS += [f"({{n}} {op} {{n}})" for op in ["+", "-", "*", "/"] * 4 + ["//", "%"]]
_TESTS = [f"({{n}} {op} {{n}})" for op in ("<", "<=", ">", ">=", "==", "!=")] * 2
_TESTS += ["({n} < {n} <= {n})", "({t} and {t})", "({t} or {t})", "(not {t})", "bool({t})", "bool({n})"]
_TESTS += ["(True if {t} else False)", "any([{t}, {t}])", "all([{t}, {t}])", "({n} in (0, 1))", "({n} not in [2])"]
_SCRAPS = [*"()[]{},.:=*-'\"\\#\n\0 x19é", "**", "<<", "lambda ", " for y in ", " if ", ".values()", "__class__"]
_SCRAPS += ["None", "f'{x}'", ":=", "9**9**9", "1j", "sum(", "[x]*9", "open(", " is ", "await ", "b''", "9" * 400]


def random_criteria(draw, stored=False):
    def term(kind, depth):
        if kind == "n" and (depth <= 0 or draw.random() < 0.4):
            return draw.choice(draw.choice([_CONSTANTS, _STORED_ATOMS if stored else ["x"]]))
        text = draw.choice(_NUMBERS if kind == "n" else _TESTS if depth > 0 else _TESTS[:6])
        head, *slots = text.split("{")
        return head + "".join(term(slot[0], depth - 1) + slot[2:] for slot in slots)

    return f"lambda x: {term('t', draw.randint(1, 4))}"


def mutated(draw, text):
    for _ in range(draw.randint(1, 3)):
        at = draw.randint(8, len(text) + 8)
        text = text[:at] + draw.choice([*_SCRAPS, ""]) + text[at + draw.choice([0, 0, 1, 3]) :]
    return text


def answer(function, argument, errors):
    with suppress(*errors):
        return function(argument)
    return None


def check_against_python(draw):
    stored = draw.random() < 0.3
    text = random_criteria(draw, stored)
    criteria, python, arguments = Criteria(text), eval(text), [STORED] if stored else VALUES
    expected = [answer(python, each, (ArithmeticError, LookupError, ValueError)) for each in arguments]
    assert [answer(criteria.holds, each, (CriteriaError,)) for each in arguments] == expected, text
    if not stored:
        holds, fails = criteria.judge(np.array([*VALUES, np.nan]))
        assert [None if fail else hold for hold, fail in zip(holds, fails, strict=True)] == [*expected, False], text


def check_damaged_text(draw):
    """Damaged text is refused, or else any answer that it gives is Python's. Returns whether it was accepted."""
    text = mutated(draw, random_criteria(draw, draw.random() < 0.3))
    try:
        criteria = Criteria(text)
    except CriteriaError:
        return False
    holds, fails = criteria.judge(np.array(VALUES))
    answers = [answer(criteria.holds, each, (CriteriaError,)) for each in [*VALUES, STORED]]
    assert [None if fail else hold for hold, fail in zip(holds, fails, strict=True)] == answers[:-1], text
    with warnings.catch_warnings(action="ignore"):
        for argument, ours in zip([*VALUES, STORED], answers, strict=True):
            assert ours is None or ours == eval(text.strip())(argument), text
    return True


if __name__ == "__main__":
    generator, rounds, accepted = random.Random(sys.argv[1]), int(sys.argv[1]), 0
    for _ in range(rounds):
        check_against_python(generator)
        accepted += check_damaged_text(generator)
    print(f"{rounds} sound and {rounds} damaged criteria, of which {accepted} were accepted: no disagreement")
