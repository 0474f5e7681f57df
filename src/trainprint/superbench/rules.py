"""Reads and validates diagnosis and summary rules."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainprint.core.errors import UsageError, did_you_mean
from trainprint.superbench.criteria import Criteria, CriteriaError
from trainprint.superbench.rule_yaml import Entry, read_yaml

_MAX_RULES = 10_000
_FUNCTIONS = ("variance", "value", "failure_check", "multi_rules")
_KEYS = ("function", "criteria", "categories", "metrics", "store", "statistics", "aggregate")
_STATISTIC = re.compile(r"mean|min|max|std|count|p(0?[1-9]|[1-9][0-9])")


@dataclass(frozen=True)
class Pattern:
    text: str
    place: str


@dataclass(frozen=True)
class Rule:
    name: str
    place: str
    category: str
    patterns: list[Pattern]


@dataclass(frozen=True)
class DiagnosisRule(Rule):
    function: str
    criteria: Criteria | None
    """None for a rule that only stores its metrics' values."""
    store: bool


@dataclass(frozen=True)
class SummaryRule(Rule):
    statistics: list[str]
    aggregate: bool | Pattern


def read_diagnosis_rules(path: Path, warnings: list[str]) -> list[DiagnosisRule]:
    rules: list[DiagnosisRule] = []
    for name, rule, keys in _rule_entries(path, warnings):
        store = keys["store"].boolean() if "store" in keys else False
        if store is None:
            raise UsageError(f"{keys['store'].place} must be true or false.")
        function, criteria = "value", None
        if not store or ("criteria" in keys and not keys["criteria"].is_null):
            function = rule.required("function", keys).text().lower()
            if function not in _FUNCTIONS:
                raise UsageError(
                    f"{keys['function'].place} is '{function}', not one of {', '.join(_FUNCTIONS)}."
                    + did_you_mean(function, _FUNCTIONS)
                )
            stored = [earlier.name for earlier in rules if earlier.store] if function == "multi_rules" else None
            criteria = _read_criteria(rule.required("criteria", keys), stored)
        patterns = [] if function == "multi_rules" else _read_patterns(rule, keys)
        category = rule.required("categories", keys).text()
        rules.append(DiagnosisRule(name, rule.place, category, patterns, function, criteria, store))
    return rules


def read_summary_rules(path: Path, warnings: list[str]) -> list[SummaryRule]:
    rules = []
    for name, rule, keys in _rule_entries(path, warnings):
        statistics = rule.required("statistics", keys).items()
        for entry in statistics:
            if not _STATISTIC.fullmatch(entry.text()):
                raise UsageError(f"{entry.place} has '{entry.text()}', not mean, min, max, std, count or p1 to p99.")
        aggregate: bool | Pattern | None = keys["aggregate"].boolean() if "aggregate" in keys else False
        if aggregate is None:
            aggregate = Pattern(keys["aggregate"].text(), keys["aggregate"].place)
        category = rule.required("categories", keys).text()
        names = [entry.text() for entry in statistics]
        rules.append(SummaryRule(name, rule.place, category, _read_patterns(rule, keys), names, aggregate))
    return rules


def _rule_entries(path: Path, warnings: list[str]) -> Iterator[tuple[str, Entry, dict[str, Entry]]]:
    entry = read_yaml(path)
    for key in ("superbench", "rules"):
        entry = entry.required(key, entry.mapping("'{key}'"))
    rules = entry.mapping("rule '{key}'")
    if not 1 <= len(rules) <= _MAX_RULES:
        raise UsageError(f"{entry.place} must hold from 1 to {_MAX_RULES:,} rules.")
    for name, rule in rules.items():
        keys = rule.mapping()
        for key, value in keys.items():
            if key not in _KEYS and (hint := did_you_mean(key[:100], set(_KEYS) - keys.keys())):
                warnings.append(f"{value.place} is ignored.{hint}")
        yield name, rule, keys


def _read_patterns(rule: Entry, keys: dict[str, Entry]) -> list[Pattern]:
    items = rule.required("metrics", keys).items()
    return [Pattern(item.text().strip(), f"{item.path}, line {item.line}: {rule.label}") for item in items]


def _read_criteria(entry: Entry, stored: list[str] | None) -> Criteria:
    """Parse and check a criteria. `stored` names the earlier stored rules under multi_rules, and is otherwise None."""
    try:
        criteria = Criteria(entry.text())
        for key in criteria.keys:
            if stored is None:
                raise CriteriaError("it subscripts a number; only multi_rules sees stored results")
            if key not in stored:
                hint = did_you_mean(str(key), stored)
                raise UsageError(f"{entry.place} reads {key!r}, which is not an earlier rule with 'store: true'.{hint}")
        if stored is None:
            _try_on_numbers(criteria)
    except CriteriaError as error:
        raise UsageError(f"{entry.place} is refused: {error}.") from error
    return criteria


def _try_on_numbers(criteria: Criteria) -> None:
    """Raise if the criteria has no answer for ordinary numbers. A valid one may fail on zero, so try a second."""
    try:
        criteria.holds(0.0)
    except CriteriaError:
        criteria.holds(0.7310585786)
