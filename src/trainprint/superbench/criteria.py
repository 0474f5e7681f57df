"""Interprets a rule's `criteria`, a lambda in a small subset of Python. The text is never passed to `eval`."""

import ast
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from trainprint.superbench.criteria_columns import OPERATORS, NeedsPythonError, truth_of_columns
from trainprint.superbench.table import Flags, Floats

_MAX_CHARACTERS = 4000
_MAX_TERMS = 500
_MAX_DEPTH = 100
_MAX_STEPS = 200_000_000
_MAX_INTEGER_BITS = 1024

_FUNCTIONS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (abs, min, max, sum, len, bool, any, all)}
_REFUSED = {
    "GeneratorExp": "a generator expression",
    "ListComp": "a list comprehension",
    "JoinedStr": "an f-string",
    "NamedExpr": "an assignment",
    "Lambda": "an inner lambda",
    "BitAnd": "'&' (write 'and')",
    "BitOr": "'|' (write 'or')",
}

_Term = Callable[[Any], Any]


class CriteriaError(ValueError):
    """The criteria is not allowed, or has no answer for some input. The caller adds the rule and its line."""


class MissingOperandError(CriteriaError):
    """A value that the criteria needs is not there."""


class Criteria:
    def __init__(self, text: str) -> None:
        self.text = text
        self._argument, self._body = _parse(text)
        terms = list(_walk(self._body))
        if len(terms) > _MAX_TERMS:
            raise CriteriaError(f"it has more than {_MAX_TERMS} terms")
        self.terms, self._steps = len(terms), 0
        self.keys: list[Any] = []
        """The constant subscripts of the argument. Under multi_rules, these name stored rules."""
        self._evaluate = self._compile(self._body)
        self.magnitudes = {t.value for t in terms if isinstance(t, ast.Constant) and not isinstance(t.value, str)}

    def holds(self, argument: float | Mapping[str, Any]) -> bool:
        try:
            answer = self._evaluate(argument)
        except KeyError as error:
            raise MissingOperandError(f"there is no value for {error}") from error
        except (ArithmeticError, LookupError, TypeError, AttributeError) as error:
            raise CriteriaError(str(error)) from error
        if not isinstance(answer, bool):
            raise CriteriaError("it does not give True or False; compare the value with a limit")
        return answer

    def judge(self, values: Floats) -> tuple[Flags, Flags]:
        """Return two masks: where the criteria holds, and where it has no answer. NaN is in neither."""
        present = ~np.isnan(values)
        holds, fails = np.zeros(values.shape, bool), np.zeros(values.shape, bool)
        try:
            with np.errstate(all="ignore"):
                return truth_of_columns(self._body, values) & present, fails
        except NeedsPythonError:
            distinct, positions = np.unique(values[present], return_inverse=True)
        self._steps += len(distinct) * self.terms
        if self._steps > _MAX_STEPS:
            raise CriteriaError(f"it takes more than {_MAX_STEPS:,} steps on this data; simplify it")
        answers = np.array([self._answer(value) for value in distinct.tolist()], np.int8)[positions]
        holds[present], fails[present] = answers == 1, answers == -1
        return holds, fails

    def _answer(self, value: float) -> int:
        try:
            return self.holds(value)
        except CriteriaError:
            return -1

    def _compile(self, node: ast.expr) -> _Term:
        match node:
            case ast.Constant(value=int() | float() | str() as constant):
                if isinstance(constant, int) and constant.bit_length() > _MAX_INTEGER_BITS:
                    raise CriteriaError(f"an integer has more than {_MAX_INTEGER_BITS} bits")
                return lambda _: constant
            case ast.Name(id=name) if name == self._argument:
                return lambda argument: argument
            case ast.List(elts=elements) | ast.Tuple(elts=elements):
                items, collect = [self._compile(e) for e in elements], list if isinstance(node, ast.List) else tuple
                return lambda argument: collect(item(argument) for item in items)
            case ast.UnaryOp(op=op, operand=operand):
                apply, inner = _operator(op), self._compile(operand)
                return lambda argument: apply(inner(argument))
            case ast.BinOp(left=left, op=op, right=right):
                apply, first, second = _operator(op), self._compile(left), self._compile(right)
                return lambda argument: _calculate(apply, first(argument), second(argument))
            case ast.BoolOp(op=op, values=operands):
                return _short_circuit([self._compile(operand) for operand in operands], isinstance(op, ast.Or))
            case ast.Compare(left=left, ops=ops, comparators=rights):
                links = [(_operator(op), self._compile(right)) for op, right in zip(ops, rights, strict=True)]
                return _chain(self._compile(left), links)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                condition, then, otherwise = map(self._compile, (test, body, orelse))
                return lambda argument: then(argument) if condition(argument) else otherwise(argument)
            case ast.Subscript(value=value, slice=index):
                if isinstance(value, ast.Name) and isinstance(index, ast.Constant):
                    self.keys.append(index.value)
                container, key = self._compile(value), self._compile(index)
                return lambda argument: container(argument)[key(argument)]
            case ast.Call(func=ast.Attribute(value=value, attr="values"), args=[], keywords=[]):
                mapping = self._compile(value)
                return lambda argument: list(mapping(argument).values())
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
                return _call(_FUNCTIONS[name], [self._compile(arg) for arg in args])
        raise CriteriaError(f"{_name_of(node)} is not allowed. Allowed calls: {', '.join(_FUNCTIONS)} and .values()")


def _parse(text: str) -> tuple[str, ast.expr]:
    if len(text) > _MAX_CHARACTERS:
        raise CriteriaError(f"it is longer than {_MAX_CHARACTERS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise CriteriaError(f"it is not valid Python ({getattr(error, 'msg', error)})") from error
    except (RecursionError, MemoryError) as error:
        raise CriteriaError(f"it is nested more than {_MAX_DEPTH} deep") from error
    match tree:
        case ast.Lambda(
            args=ast.arguments(posonlyargs=[], args=[only], vararg=None, kwonlyargs=[], kwarg=None, defaults=[])
        ) if only.arg not in _FUNCTIONS:
            return only.arg, tree.body
    raise CriteriaError("it must be a lambda of one argument, such as 'lambda x: x < -0.05'")


def _walk(node: ast.AST, depth: int = 0) -> Iterator[ast.AST]:
    if depth > _MAX_DEPTH:
        raise CriteriaError(f"it is nested more than {_MAX_DEPTH} deep")
    if isinstance(node, ast.expr):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, depth + 1)


def _name_of(node: ast.AST) -> str:
    match node:
        case ast.Call(keywords=[_, *_]):
            return "a keyword argument"
        case ast.Call(func=function):
            return f"the call of '{ast.unparse(function)[:80]}'"
        case ast.Name(id=name):
            return f"the name '{name}'"
        case ast.Attribute(attr=name):
            return f"the attribute '{name}'"
        case ast.Constant(value=constant):
            return f"the constant {constant!r}"
    return _REFUSED.get(type(node).__name__, f"the construct '{type(node).__name__}'")


def _operator(op: ast.AST) -> Callable[..., Any]:
    if type(op) not in OPERATORS:
        raise CriteriaError(f"{_name_of(op)} is not allowed")
    return OPERATORS[type(op)]


def _calculate(apply: Callable[..., Any], left: Any, right: Any) -> Any:
    """Apply an arithmetic operator to real numbers of bounded size, so that it cannot take much time or memory."""
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        raise TypeError("arithmetic needs numbers")
    is_integer_power = apply is operator.pow and isinstance(left, int) and isinstance(right, int)
    if is_integer_power and abs(left) > 1 and (int(left).bit_length() - 1) * right > _MAX_INTEGER_BITS:
        raise OverflowError("a power is too large")
    result = apply(left, right)
    if isinstance(result, complex) or (isinstance(result, int) and result.bit_length() > _MAX_INTEGER_BITS):
        raise OverflowError("a result is too large, or not a real number")
    return result


def _call(function: Callable[..., Any], arguments: list[_Term]) -> _Term:
    def call(argument: Any) -> Any:
        values = [each(argument) for each in arguments]
        if function is sum and len(values) == 2 and not isinstance(values[1], int | float):
            raise TypeError("sum adds numbers")
        try:
            return function(*values)
        except ValueError as error:
            raise MissingOperandError(f"{function.__name__}() has no values") from error

    return call


def _short_circuit(operands: list[_Term], stop_on: bool) -> _Term:
    def evaluate(argument: Any) -> Any:
        for operand in operands:
            if bool(value := operand(argument)) == stop_on:
                break
        return value

    return evaluate


def _chain(first: _Term, links: list[tuple[Callable[..., Any], _Term]]) -> _Term:
    def evaluate(argument: Any) -> bool:
        left = first(argument)
        for compare, term in links:
            if not compare(left, right := term(argument)):
                return False
            left = right
        return True

    return evaluate
