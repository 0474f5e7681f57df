"""Evaluates the usual criteria on whole columns, in the cases where NumPy and Python must agree."""

import ast
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from trainprint.superbench.table import Floats

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


class NeedsPythonError(Exception):
    """NumPy might disagree with Python on this expression, so the values must be evaluated one by one."""


def truth_of_columns(node: ast.expr, x: Floats) -> Any:
    match node:
        case ast.Constant(value=bool() as constant):
            return np.bool_(constant)
        case ast.Compare(left=left, ops=ops, comparators=rights):
            sides, answer = [_number_columns(side, x) for side in (left, *rights)], np.True_
            for op, first, second in zip(ops, sides, sides[1:], strict=False):
                if isinstance(op, ast.In | ast.NotIn):
                    raise NeedsPythonError
                answer = answer & OPERATORS[type(op)](first, second)
            return answer
        case ast.BoolOp(op=op, values=operands):
            combine = operator.or_ if isinstance(op, ast.Or) else operator.and_
            return reduce(combine, (truth_of_columns(operand, x) for operand in operands))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return ~truth_of_columns(operand, x)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return np.where(*(truth_of_columns(part, x) for part in (test, body, orelse)))
        case ast.Call(func=ast.Name(id="bool"), args=[operand]):
            return truth_of_columns(operand, x)
    raise NeedsPythonError


def _number_columns(node: ast.expr, x: Floats) -> Any:
    match node:
        case ast.Name():
            return x
        case ast.Constant(value=int() | float() as constant) if isinstance(constant, float) or constant <= 2**53:
            return np.float64(constant)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as op, operand=operand):
            return OPERATORS[type(op)](_number_columns(operand, x))
        case ast.Call(func=ast.Name(id="abs"), args=[operand]):
            return np.abs(_number_columns(operand, x))
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, right=right):
            first, second = _number_columns(left, x), _number_columns(right, x)
            result = OPERATORS[type(op)](first, second)
            # Python raises on a zero divisor, and keeps large integers exact.
            if not (isinstance(op, ast.Div) and np.any(second == 0)) and (result.ndim or abs(result) < 2**53):
                return result
    raise NeedsPythonError
