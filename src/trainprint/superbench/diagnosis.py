"""Accepts or rejects each node by the diagnosis rules."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trainprint.core.errors import UsageError
from trainprint.superbench.criteria import Criteria, CriteriaError, MissingOperandError
from trainprint.superbench.names import benchmark_key, format_names, without_rank
from trainprint.superbench.rules import DiagnosisRule
from trainprint.superbench.selection import Selection, Selector
from trainprint.superbench.table import Flags, Floats, ResultTable

Verdict = Literal["accepted", "rejected", "inconclusive"]

_MAX_JUDGEMENTS = 100_000_000
# The outcomes of one rule on one value. 0 means that the value passed.
_VIOLATES, _MISSING, _NO_BASELINE, _NO_ANSWER, _INFINITE = 1, 2, 3, 4, 5


@dataclass(frozen=True)
class Judgement:
    node: str
    verdict: Verdict
    categories: tuple[str, ...] = ()
    issues: int = 0
    details: str = ""
    only_missing: bool = False
    """Whether the run is rejected only for missing values, which --allow-missing would let pass."""


@dataclass(frozen=True)
class Diagnosis:
    judgements: list[Judgement]
    """One for each row of the table."""
    functions: dict[int, str]
    """For each selected column, the function of the last rule to judge it; empty if it was only stored."""
    judged: Floats
    """For each cell, what that rule's criteria received."""
    violations: Flags
    unchecked: list[str]
    """The rules and patterns that select no metric, described for the verdict line."""


def diagnose(
    table: ResultTable,
    rules: Sequence[DiagnosisRule],
    baseline: Mapping[str, float] | None,
    warnings: list[str],
    *,
    allow_missing: bool = False,
) -> Diagnosis:
    selections = Selector(table.metrics, warnings).select_all(rules)
    if _values_read_per_node(rules, selections) * len(table.nodes) > _MAX_JUDGEMENTS:
        raise UsageError(f"The rules read more than {_MAX_JUDGEMENTS:,} values in all. Split the data or the rules.")
    judge = _Judge(table, baseline, warnings, allow_missing)
    for rule, selection in zip(rules, selections, strict=True):
        judge.apply(rule, selection)
    if not judge.can_reject:
        warnings.append("Only rules with 'store: true' select anything, and no multi_rules rule judges their results.")
    _warn_of_unreported(table, rules, baseline or {}, warnings)
    judgements = [judge.judgement(row) for row in range(len(table.nodes))]
    return Diagnosis(judgements, judge.functions, judge.judged, judge.violations, list(_unchecked(rules, selections)))


def _unchecked(rules: Sequence[DiagnosisRule], selections: Sequence[Selection]) -> Iterator[str]:
    for rule, selection in zip(rules, selections, strict=True):
        # Under failure_check, a pattern that matches nothing rejects the node, so it was checked.
        unmatched = [] if rule.function == "failure_check" else selection.unmatched
        idle = [pattern.text for pattern in rule.patterns if pattern in unmatched or "/" not in pattern.text]
        if idle and len(idle) == len(rule.patterns):
            yield f"rule '{rule.name}'"
        else:
            yield from (f"'{text}' in rule '{rule.name}'" for text in idle)


def variance(values: Floats, baselines: Floats | float) -> Floats:
    """Return the relative difference from the baseline, which is negative below it. A zero baseline gives 0 or inf."""
    with np.errstate(all="ignore"):
        return np.where(values == baselines, 0.0, (values - baselines) / np.abs(baselines))


def judge_values(rule: DiagnosisRule, criteria: Criteria, values: Floats) -> tuple[Flags, Flags]:
    try:
        return criteria.judge(values)
    except CriteriaError as error:
        raise UsageError(f"{rule.place}: its criteria is refused: {error}.") from error


@dataclass(frozen=True)
class _Findings:
    """One rule's outcome for each value. It is formatted later, and only for the nodes that are not accepted."""

    rule: DiagnosisRule
    columns: list[int]
    baselines: list[float]
    codes: np.ndarray[Any, np.dtype[np.int8]]
    has_any: Any


class _Judge:
    def __init__(
        self, table: ResultTable, baseline: Mapping[str, float] | None, warnings: list[str], allow_missing: bool
    ) -> None:
        self._table, self._baseline, self._warnings, self._allow_missing = table, baseline, warnings, allow_missing
        self._rejected, self._incomplete, self._undecided = np.zeros((3, len(table.nodes)), bool)
        self._findings: list[_Findings] = []
        self._notes: list[list[tuple[str | None, str]]] = [[] for _ in table.nodes]
        self._counts: dict[str, list[int]] = {}
        self._stored_columns: dict[str, list[int]] = {}
        self.can_reject = False
        self.functions: dict[int, str] = {}
        self.judged = np.full(table.values.shape, np.nan)
        self.violations = np.zeros(table.values.shape, bool)

    def apply(self, rule: DiagnosisRule, selection: Selection) -> None:
        if rule.function == "multi_rules" and rule.criteria:
            counts = np.array([self._combine(rule, rule.criteria, row) for row in range(len(self._table.nodes))], int)
        else:
            counts = self._judge_columns(rule, selection.columns)
        if rule.function == "failure_check":
            counts += len(selection.unmatched)
            absent = [(None if rule.store else rule.category, f"{each.text}_miss") for each in selection.unmatched]
            for notes in self._notes:
                notes += absent
        if not rule.criteria:
            self._stored_columns[rule.name] = selection.columns
        elif rule.store:
            self._counts[rule.name] = counts.tolist()
        else:
            self._rejected |= counts > 0
            self.can_reject |= bool(selection.columns or counts.any()) or rule.function == "multi_rules"

    def judgement(self, row: int) -> Judgement:
        node = self._table.nodes[row]
        rejected = self._rejected[row] or self._incomplete[row]
        if not (rejected or self._undecided[row]):
            return Judgement(node, "accepted")
        notes = [*self._notes[row], *self._describe(row)]
        categories = tuple(sorted({category for category, _ in notes if category is not None}))
        details = sorted({detail for _, detail in notes})
        verdict: Verdict = "rejected" if rejected else "inconclusive"
        only_missing = bool(rejected and not self._rejected[row])
        return Judgement(node, verdict, categories, len(details), ",".join(details), only_missing)

    def _judge_columns(self, rule: DiagnosisRule, columns: list[int]) -> Any:
        """Apply a rule to its columns, and return the number of violations in each row."""
        values = self._table.numbers(columns)
        codes = np.zeros(values.shape, np.int8)
        missing, infinite = np.isnan(values), np.isinf(values)
        baselines = self._baselines(rule, columns) if rule.function == "variance" else []
        if baselines:
            values = variance(values, np.array(baselines))
            if not self._allow_missing:
                codes[:, np.isnan(baselines)] = _NO_BASELINE
        codes[missing] = _MISSING
        # Infinity is a failed measurement, so it never passes, even where it is on the good side of a limit.
        codes[infinite] = _INFINITE
        if rule.criteria:
            violates, has_no_answer = judge_values(rule, rule.criteria, values)
            codes[violates], codes[has_no_answer] = _VIOLATES, _NO_ANSWER
            self.functions |= dict.fromkeys(columns, rule.function)
            self.judged[:, columns] = values
            self.violations[:, columns] |= violates
        else:
            self.functions = dict.fromkeys(columns, "") | self.functions
        self._findings.append(_Findings(rule, columns, baselines, codes, codes.any(axis=1)))
        self._undecided |= (codes >= _NO_BASELINE).any(axis=1)
        if not self._allow_missing:
            self._incomplete |= missing.any(axis=1)
        counted = [_VIOLATES, _MISSING] if rule.function == "failure_check" else [_VIOLATES]
        return np.isin(codes, counted).sum(axis=1)

    def _baselines(self, rule: DiagnosisRule, columns: list[int]) -> list[float]:
        names = [self._table.metrics[column] for column in columns]
        if names and self._baseline is None:
            raise UsageError(f"{rule.place} uses 'variance', which needs --baseline-file.")
        baseline = self._baseline or {}
        found = [next((baseline[key] for key in _baseline_keys(name) if key in baseline), math.nan) for name in names]
        if absent := [name for name, value in zip(names, found, strict=True) if math.isnan(value)]:
            self._warnings.append(f"{rule.place} cannot judge {format_names(absent)}: the baseline has no such value.")
        return found

    def _combine(self, rule: DiagnosisRule, criteria: Criteria, row: int) -> bool:
        stored: dict[str, Any] = {name: counts[row] for name, counts in self._counts.items()}
        for name, columns in self._stored_columns.items():
            cells = zip(columns, self._table.values[row, columns].tolist(), strict=True)
            stored[name] = {self._table.metrics[column]: value for column, value in cells if not math.isnan(value)}
        try:
            holds = criteria.holds(stored)
        except CriteriaError as error:
            if not (self._allow_missing and isinstance(error, MissingOperandError)):
                self._undecided[row] = True
                self._notes[row].append(("RuleError", f"{rule.name}:{criteria.text}(ERROR: {error})"))
            return False
        if holds:
            self._notes[row].append((None if rule.store else rule.category, f"{rule.name}:{criteria.text}"))
        return holds

    def _describe(self, row: int) -> Iterator[tuple[str | None, str]]:
        """Yield a category and a detail for each finding in the row."""
        values = self._table.values[row].tolist()
        for found in (found for found in self._findings if found.has_any[row]):
            rule, codes = found.rule, found.codes[row]
            positions = codes.nonzero()[0]
            for position, code in zip(positions.tolist(), codes[positions].tolist(), strict=True):
                column = found.columns[position]
                name = self._table.metrics[column]
                if code == _INFINITE:
                    yield "NotFinite", f"{name}(VAL: {values[column]!r})"
                elif code == _MISSING or not rule.criteria:
                    yield "FailedTest", f"{name}_miss"
                elif code == _NO_BASELINE:
                    yield "NoBaseline", f"{name}_no_baseline"
                elif code == _NO_ANSWER:
                    yield "RuleError", f"{name}(VAL: {values[column]!r} ERROR: no answer Rule:{rule.criteria.text})"
                else:
                    baseline = found.baselines[position] if found.baselines else None
                    figures = _format_violation(values[column], baseline, rule.criteria)
                    yield None if rule.store else rule.category, f"{name}({figures} Rule:{rule.criteria.text})"


def _values_read_per_node(rules: Sequence[DiagnosisRule], selections: Sequence[Selection]) -> int:
    total = stored = 0
    for rule, selection in zip(rules, selections, strict=True):
        total += len(selection.columns) + len(selection.unmatched)
        if rule.function == "multi_rules" and rule.criteria:
            total += rule.criteria.terms + stored
        if rule.store:
            stored += 1 if rule.criteria else len(selection.columns)
    return total


def _format_violation(value: float, baseline: float | None, criteria: Criteria) -> str:
    """Format a violation as SuperBench does, but with all digits where rounding would hide the difference."""
    shown = f"{value:.4f}"
    if baseline is None:
        looks_like_limit = float(shown) != value and abs(float(shown)) in criteria.magnitudes
        return f"VAL: {value!r}" if looks_like_limit else f"VAL: {shown}"
    expected = f"{baseline:.4f}"
    if value != baseline and float(shown) == float(expected):
        shown, expected = repr(value), repr(baseline)
    against_zero = math.copysign(math.inf, value) if value else 0.0
    percent = (value - baseline) / abs(baseline) * 100 if baseline else against_zero
    digits = ".2g" if 0 < abs(percent) < 0.005 else ".2f"
    return f"B/L: {expected} VAL: {shown} VAR: {percent:{digits}}%"


def _baseline_keys(name: str) -> tuple[str, str]:
    return name, without_rank(name) if ":" in name else benchmark_key(name)


def _warn_of_unreported(
    table: ResultTable, rules: Sequence[DiagnosisRule], baseline: Mapping[str, float], warnings: list[str]
) -> None:
    """Warn of baseline metrics that no node reports. They have no column, so no rule can find them missing."""
    reported = {key for name in table.metrics for key in _baseline_keys(name)}
    unreported = [name for name in baseline if name not in reported]
    selector = Selector(unreported, warnings)
    for rule in rules:
        if names := sorted({unreported[at] for pattern in rule.patterns for at in selector.matching(pattern)}):
            warnings.append(f"{rule.place}: the baseline has {format_names(names)}, which no node reports.")
