"""Each case's answer and bound, against integer arithmetic on the very floats that the device is given."""

from itertools import product
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainprint.probe import operators
from trainprint.probe.cases import cases_for
from trainprint.probe.collectives import collective_cases
from trainprint.probe.rounds import draw

CPU = torch.device("cpu")
SEEDS = st.integers(0, 2**48)
ACCUMULATOR_BITS = {"fp32": 24, "tf32": 24, "bf16": 24, "fp16": 24, "fp8": 14}
OPERAND_BITS = {"fp32": 24, "tf32": 11, "bf16": 8, "fp16": 11, "fp8": 4}
# Every float here is a whole number of these.
UNIT = 2**150


def cases(kind):
    """The CPU's cases, and a Hopper GPU's, which are drawn on the host too."""
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        both = [(device, case) for device in (CPU, torch.device("cuda", 0)) for case in cases_for(device)]
    return [pytest.param(case, id=f"{device.type} {case.name}") for device, case in both if case.kind == kind]


def integers(tensor, unit=1):
    """Return Python's own integers, which neither round nor overflow."""
    scaled = tensor.double().numpy() * float(unit)
    assert (scaled == np.floor(scaled)).all()
    return np.array([int(value) for value in scaled.flat], object).reshape(scaled.shape)


def check_sum(terms, answer, bound):
    """Return the bits that the largest partial sum needs, in the sum's own unit."""
    terms = [term for term in terms if term]
    assert sum(terms) == answer
    unit = min((term & -term for term in terms), default=1)
    peak = max(sum(term for term in terms if term > 0), -sum(term for term in terms if term < 0)) // unit
    assert peak < 2**bound
    return peak.bit_length()


def check_operands(case, problem):
    for table in (each.table for each in (*problem.operands, problem.answer)):
        values = table.double()
        assert values.isfinite().all() and (values[values != 0].abs() >= torch.finfo(table.dtype).tiny).all()
    for operand in problem.operands:
        assert not (operand.table.double().frexp().mantissa * 2 ** OPERAND_BITS[case.dtype]).frac().any()


@pytest.mark.parametrize("case", cases("product"))
@settings(max_examples=2)
@given(seed=SEEDS)
def test_products(case, seed):
    problem = draw(case, [seed])
    check_operands(case, problem)
    a, b, answer = (each.table.reshape(each.table.shape[-2:]) for each in (*problem.operands[:2], problem.answer))
    assert case.bound <= ACCUMULATOR_BITS[case.dtype]
    # fp64 has room for every sum of the table. Python's integers then prove the bound of one.
    assert torch.equal(a.double() @ b.double(), answer.double())
    row, column = np.random.default_rng(seed).integers(answer.shape).tolist()
    terms = integers(a[row], UNIT) * integers(b[:, column], UNIT)
    used = check_sum(terms, integers(answer[row, column], UNIT**2).item(), case.bound)
    assert max(terms[terms > 0].sum(), -terms[terms < 0].sum()) <= int(torch.finfo(answer.dtype).max) * UNIT**2
    if case.variant in ("square", "first transposed") or case.name == "product fp8 widest operands":
        assert used >= case.bound - 1


@pytest.mark.parametrize("case", cases("convolution"))
@settings(max_examples=2)
@given(seed=SEEDS)
def test_convolutions(case, seed):
    problem = draw(case, [seed])
    check_operands(case, problem)
    first, second, answer = (each.table.long() for each in (*problem.operands, problem.answer))
    assert case.bound <= OPERAND_BITS["fp32" if case.dtype == "tf32" else case.dtype]
    i, j, y, x = place = tuple(np.random.default_rng(seed).integers(answer.shape).tolist())
    padded = torch.nn.functional.pad(first, [1] * 4)
    if case.variant == "forward":
        terms = padded[i, :, y : y + 3, x : x + 3] * second[j]
    elif case.variant == "input gradient":
        terms = padded[i, :, y : y + 3, x : x + 3] * second[:, j].flip(1, 2)
    else:
        terms = padded[:, j, y : y + first.shape[2], x : x + first.shape[3]] * second[:, i]
    check_sum(terms.flatten().tolist(), answer[place].item(), case.bound)


@pytest.mark.parametrize("case", cases("attention"))
@settings(max_examples=2)
@given(seed=SEEDS)
def test_each_query_scores_zero_on_one_key_and_underflows_on_all_others(case, seed):
    problem = draw(case, [seed])
    queries, keys, values, answer = (each.table[0].long() for each in (*problem.operands, problem.answer))
    for query in np.random.default_rng(seed).integers(queries.shape[1], size=3).tolist():
        terms = queries[0, query] * keys[0]
        scores = terms.sum(1)
        key = int(scores.argmax())
        assert scores[key] == 0 and (scores > -256).sum() == 1 and (key <= query or not problem.options["causal"])
        assert max(terms.clamp(min=0).sum(1).max(), -terms.clamp(max=0).sum(1).min()) < 2**case.bound
        source, target = (query, key) if problem.operator is operators.attention_value_gradient else (key, query)
        assert torch.equal(answer[:, target], values[:, source])


@pytest.mark.parametrize("case", cases("sum"))
@settings(max_examples=2)
@given(seed=SEEDS)
def test_sums(case, seed):
    problem = draw(case, [seed])
    check_operands(case, problem)
    row = seed % len(problem.answer.table)
    answer = integers(problem.answer.table[row], UNIT).flat[-1]
    assert check_sum(integers(problem.operands[0].table[row], UNIT), answer, case.bound) >= 18


@pytest.mark.parametrize(("ranks", "number"), list(product([2, 3], range(2, 6))))
@settings(max_examples=3)
@given(seed=SEEDS)
def test_sums_over_ranks(ranks, number, seed):
    of_ranks = [list(collective_cases(CPU, rank, ranks))[number] for rank in range(ranks)]
    problems = [draw(case, [seed]) for case in of_ranks]
    terms = np.stack([integers(problem.operands[0].table[0]) for problem in problems], 1)
    assert of_ranks[0].bound == OPERAND_BITS[of_ranks[0].dtype]
    for own, answer in zip(terms, integers(problems[-1].answer.table[0]), strict=True):
        check_sum(own, answer, of_ranks[0].bound)


def test_more_ranks_than_bf16_can_count():
    (case,) = (case for case in collective_cases(CPU, 0, 300) if case.dtype == "bf16")
    assert 100 < draw(case, [0]).answer.table.abs().max() < 2**8
