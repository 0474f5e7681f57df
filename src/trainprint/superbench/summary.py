"""Computes statistics of metrics over all nodes, as the summary rules ask."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainprint.superbench.names import is_deterministic
from trainprint.superbench.rules import SummaryRule
from trainprint.superbench.selection import Selector
from trainprint.superbench.table import Floats, ResultTable


class Figure(NamedTuple):
    metric: str
    statistic: str
    value: float | None
    """None, with no metric, for a rule that selects nothing."""


def summarize(
    table: ResultTable, rules: Sequence[SummaryRule], digits: int, warnings: list[str]
) -> dict[str, list[Figure]]:
    """Compute every rule's statistics, grouped by category."""
    selector = Selector(table.metrics, warnings)
    categories: dict[str, list[Figure]] = {}
    for rule, selection in zip(rules, selector.select_all(rules), strict=True):
        figures = categories.setdefault(rule.category, [])
        if not selection.columns:
            figures += [Figure("", statistic, None) for statistic in rule.statistics]
        for name, columns in selector.pools(rule, selection.columns).items():
            samples = samples_of(table, columns)
            ordered = np.sort(samples)
            for statistic in rule.statistics:
                value = _statistic(statistic, samples, ordered)
                figures.append(Figure(name, statistic, value if is_deterministic(name) else rounded(value, digits)))
    return {category: sorted(figures, key=lambda figure: figure.metric) for category, figures in categories.items()}


def samples_of(table: ResultTable, columns: Sequence[int]) -> Floats:
    """Return all values in the columns that are not missing, as one array."""
    values = table.numbers(columns).T.ravel()
    return values[~np.isnan(values)]


def mean(samples: Floats) -> float:
    """Return the mean, clamped to the samples' range so that the mean of identical values is exact."""
    with np.errstate(all="ignore"):
        return float(min(max(samples.mean(), samples.min()), samples.max()))


def rounded(value: float, digits: int) -> float:
    """Round to significant digits below 1 and to decimal places otherwise. With 0 digits, do not round."""
    if not digits:
        return value
    return float(f"{value:.{digits}g}") if abs(value) < 1 else round(value, digits)


def _statistic(name: str, samples: Floats, ordered: Floats) -> float:
    if name == "count":
        return float(len(samples))
    if len(samples) < (2 if name == "std" else 1):
        return math.nan
    if name == "mean":
        return mean(samples)
    if name == "std":
        with np.errstate(all="ignore"):
            return math.sqrt(np.square(samples - mean(samples)).sum() / (len(samples) - 1))
    percent = int({"min": "0", "max": "100"}.get(name, name[1:]))
    below, hundredths = divmod((len(samples) - 1) * percent, 100)
    low, high = float(ordered[below]), float(ordered[below + 1 if hundredths else below])
    return low if low == high or math.isinf(low) else low + (high - low) * hundredths / 100
