"""Reads SuperBench's baseline.json, and computes a new one from many nodes' results."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from trainprint.core.errors import UsageError
from trainprint.core.json_objects import json_objects
from trainprint.superbench.diagnosis import judge_values, variance
from trainprint.superbench.names import format_names, is_deterministic
from trainprint.superbench.rules import DiagnosisRule, SummaryRule
from trainprint.superbench.selection import Selector
from trainprint.superbench.summary import mean, samples_of
from trainprint.superbench.table import Floats, ResultTable, to_number

_RECOMPUTE = -1
_MAX_ROUNDING_ERROR = 0.005


@dataclass
class _Pool:
    """Columns whose values are pooled into one baseline value, and the keys under which it is written."""

    keys: list[str]
    columns: list[int]
    rules: list[DiagnosisRule] = field(default_factory=list)


def read_baseline(path: Path) -> dict[str, float]:
    """Read a baseline file, leaving out entries that are null, NaN or infinite."""
    records = list(islice(json_objects(path), 2))
    if len(records) != 1:
        raise UsageError(f"{path} must hold one JSON object of metrics and their values.")
    baseline: dict[str, float] = {}
    for key, value in records[0].pairs:
        name = key.strip()
        try:
            if name in baseline:
                raise ValueError(f"{name} is given twice.")
            number = to_number(name, value)
        except ValueError as error:
            raise UsageError(f"{records[0].place(key)}: {error}") from error
        baseline[name] = value if type(value) is int and value == number else number
    return {name: value for name, value in baseline.items() if math.isfinite(value)}


def generate_baseline(
    table: ResultTable,
    summary_rules: Sequence[SummaryRule],
    diagnosis_rules: Sequence[DiagnosisRule] | None,
    earlier: Mapping[str, float],
    digits: int,
    warnings: list[str],
) -> dict[str, str]:
    """Compute each metric's baseline. The numbers are text, since SuperBench's files keep trailing zeros."""
    pools = _find_pools(table, summary_rules, warnings)
    if diagnosis_rules is not None:
        pools = _selected_pools(table, pools, diagnosis_rules, warnings)
    pinned = {name for name, value in earlier.items() if value != _RECOMPUTE}
    computed: dict[str, str] = {}
    for pool in pools:
        if not pinned.issuperset(pool.keys):
            computed |= _pool_baseline(table, pool, digits, warnings)
    if kept := sorted(pinned & {key for pool in pools for key in pool.keys}):
        warnings.append(f"The earlier baseline is kept for {format_names(kept)}. To recompute a value, set it to -1.")
    if not computed and not kept:
        raise UsageError("The selected metrics hold no finite value, so there is no baseline to write.")
    if left := sorted(earlier.keys() - pinned - computed.keys()):
        warnings.append(f"{format_names(left)} cannot be recomputed from this data, and stays -1.")
    copied = {name: repr(value) for name, value in earlier.items() if name in pinned or name not in computed}
    return dict(sorted((computed | copied).items()))


def _find_pools(table: ResultTable, rules: Sequence[SummaryRule], warnings: list[str]) -> list[_Pool]:
    selector = Selector(table.metrics, warnings)
    pools: dict[tuple[str, ...], _Pool] = {}
    for rule, selection in zip(rules, selector.select_all(rules), strict=True):
        for name, columns in selector.pools(rule, selection.columns).items():
            members = [table.metrics[column] for column in columns]
            keys = members if selector.starred(rule, members[0]) else [name]
            pools[tuple(keys)] = _Pool(keys, columns)
    return list(pools.values())


def _selected_pools(
    table: ResultTable, pools: list[_Pool], rules: Sequence[DiagnosisRule], warnings: list[str]
) -> list[_Pool]:
    """Keep the pools that a rule selects, by a key or by a member's name, and attach those rules to them."""
    owners: dict[str, set[int]] = {}
    for number, pool in enumerate(pools):
        for name in (*pool.keys, *(table.metrics[column] for column in pool.columns)):
            owners.setdefault(name, set()).add(number)
    names = list(owners)
    for rule, selection in zip(rules, Selector(names, warnings).select_all(rules), strict=True):
        for number in {number for at in selection.columns for number in owners[names[at]]}:
            pools[number].rules.append(rule)
    return [pool for pool in pools if pool.rules]


def _pool_baseline(table: ResultTable, pool: _Pool, digits: int, warnings: list[str]) -> dict[str, str]:
    samples = samples_of(table, pool.columns)
    finite = samples[np.isfinite(samples)]
    if not len(finite):
        warnings.append(f"{format_names(pool.keys)} has no finite value on any node, and gets no baseline.")
        return {}
    if len(finite) < len(samples):
        warnings.append(f"Infinite values of {format_names(pool.keys)} are left out of its baseline.")
    if is_deterministic(pool.keys[0]):
        by_name = {table.metrics[c]: repr(v) for c in pool.columns if (v := _majority(table, c, warnings)) is not None}
        # Ranks see different data, so their fingerprints share a key only where they are the same.
        distinct = set(by_name.values())
        return dict.fromkeys(pool.keys, *distinct) if len(distinct) == 1 else by_name
    figure = _trimmed_mean(finite, pool.rules)
    return {key: repr(figure) if "deterministic" in key else _rounded_text(figure, digits) for key in pool.keys}


def _majority(table: ResultTable, column: int, warnings: list[str]) -> float | None:
    """Return the value that most nodes gave. A node votes once for each distinct value, however often it ran."""
    name = table.metrics[column]
    cells = zip(table.nodes, table.values[:, column].tolist(), strict=True)
    votes = [(node, value) for node, value in dict.fromkeys(cells) if math.isfinite(value)]
    if not votes:
        return None
    tally = Counter(value for _, value in votes).most_common()
    winner, count = tally[0]
    if 2 * count <= len(votes):
        sides = [f"{value!r} on {format_names([n for n, v in votes if v == value])}" for value, _ in tally[:3]]
        raise UsageError(
            f"{name} has no majority value: {'; '.join(sides)}. Add nodes, or leave out those that are known to differ."
        )
    if dissenters := [node for node, value in votes if value != winner]:
        warnings.append(f"{name} differs from the majority on {format_names(dissenters)}.")
    return float(winner)


def _trimmed_mean(samples: Floats, rules: Sequence[DiagnosisRule]) -> float:
    """Drop the samples that violate a rule against the mean, until none does. This is SuperBench's fix_threshold."""
    figure = mean(samples)
    for rule in rules:
        while rule.criteria and (figure != 0 or rule.function != "variance"):
            received = variance(samples, figure) if rule.function == "variance" else samples
            violates, _ = judge_values(rule, rule.criteria, received)
            if violates.all() or not violates.any():
                break
            samples = samples[~violates]
            figure = mean(samples)
    return figure


def _rounded_text(value: float, digits: int) -> str:
    """Round as SuperBench does, but add digits until the rounding error is small beside a typical threshold."""
    while True:
        text = repr(float(f"{value:.{digits}g}")) if abs(value) < 1 else f"{value:.{digits}f}"
        if abs(float(text) - value) <= _MAX_ROUNDING_ERROR * abs(value):
            return text
        digits += 1
