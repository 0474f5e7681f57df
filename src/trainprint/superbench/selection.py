"""Selects and pools metrics by a rule's regular expressions, within limits of time and size."""

import difflib
import math
import re
import time
import warnings as python_warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from trainprint.core.errors import UsageError
from trainprint.superbench.names import benchmark_key, format_names, without_rank
from trainprint.superbench.rules import Pattern, Rule, SummaryRule

_MAX_PATTERN_CHARACTERS = 2000
_MAX_REPEATS = 100_000
_MAX_SECONDS_PER_MATCH = 1.0
_MAX_SECONDS = 30.0
_MAX_HINTS = 20
_REPEAT_COUNT = re.compile(r"\{(\d+)")
_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z]*x")


@dataclass(frozen=True)
class Selection:
    columns: list[int]
    unmatched: list[Pattern]


class Selector:
    def __init__(self, metrics: Sequence[str], warnings: list[str]) -> None:
        self._metrics, self._warnings = metrics, warnings
        self._by_benchmark: dict[str, list[int]] = defaultdict(list)
        for column, name in enumerate(metrics):
            self._by_benchmark[benchmark_key(name)].append(column)
        self._compiled: dict[str, Any] = {}
        self._deadline = time.process_time() + _MAX_SECONDS
        self._hints_left = _MAX_HINTS

    def select_all(self, rules: Sequence[Rule]) -> list[Selection]:
        """Select each rule's columns. Warn of a pattern that matches nothing, and raise if none matches anything."""
        selections = [self._select(rule) for rule in rules]
        if not any(selection.columns for selection in selections):
            raise UsageError("No rule selects any metric in the data, so there is nothing to judge or summarise.")
        return selections

    def matching(self, pattern: Pattern) -> list[int]:
        columns = self._by_benchmark.get(benchmark_key(pattern.text), []) if "/" in pattern.text else []
        try:
            return [c for c in columns if self._metrics[c] == pattern.text or self._search(pattern, self._metrics[c])]
        except re.error as error:
            if same := [column for column in columns if self._metrics[column] == pattern.text]:
                return same
            raise UsageError(
                f"{pattern.place}: '{pattern.text}' is not a valid regular expression ({error})."
            ) from error

    def pools(self, rule: SummaryRule, columns: Iterable[int]) -> dict[str, list[int]]:
        """Group the columns by their pooled names."""
        pools = defaultdict(list)
        for column in columns:
            name = self._metrics[column]
            pools[self.starred(rule, name) or (without_rank(name) if rule.aggregate else name)].append(column)
        return pools

    def starred(self, rule: SummaryRule, name: str) -> str | None:
        """Replace each part of the name that the rule's `aggregate` captures with `*`. Return None if none matches."""
        if not isinstance(rule.aggregate, Pattern):
            return None
        try:
            match = self._search(rule.aggregate, name)
        except re.error as error:
            raise UsageError(f"{rule.aggregate.place} is not a valid regular expression ({error}).") from error
        if not self._compiled[rule.aggregate.text].groups:
            raise UsageError(f"{rule.aggregate.place} must be true, false, or a regular expression with a (group).")
        if not match:
            return None
        pooled, position = "", 0
        for start, end in sorted(match.regs[1:], key=lambda span: (span[0], -span[1])):
            if start >= position:  # Neither inside another group nor unused.
                pooled, position = f"{pooled}{name[position:start]}*", end
        return pooled + name[position:]

    def _select(self, rule: Rule) -> Selection:
        columns: set[int] = set()
        unmatched = []
        for pattern in rule.patterns:
            if "/" not in pattern.text:
                self._warn(pattern, "is dropped, since a pattern has the form benchmark/metric")
            elif found := self.matching(pattern):
                columns.update(found)
            else:
                unmatched.append(pattern)
                self._warn(pattern, "selects no metric")
        return Selection(sorted(columns), unmatched)

    def _warn(self, pattern: Pattern, problem: str) -> None:
        self._hints_left -= 1
        nearest = self._nearest(pattern.text) if self._hints_left >= 0 else []
        hint = f" Nearest metrics: {format_names(nearest)}." if nearest else ""
        self._warnings.append(f"{pattern.place}: '{pattern.text}' {problem}.{hint}")

    def _nearest(self, text: str) -> list[str]:
        """Find the most similar metric names. difflib is slow, so it only ranks those that share the most trigrams."""
        triples = {text[start : start + 3] for start in range(min(len(text), 200))}
        shortlist = sorted(self._metrics[:10_000], key=lambda name: -sum(triple in name for triple in triples))[:20]
        return difflib.get_close_matches(text[:200], shortlist, n=3, cutoff=0)

    def _search(self, pattern: Pattern, name: str) -> Any:
        if pattern.text not in self._compiled:
            self._compiled[pattern.text] = _compile(pattern)
        try:
            if time.process_time() > self._deadline:
                raise TimeoutError
            return self._compiled[pattern.text].search(name, timeout=_MAX_SECONDS_PER_MATCH)
        except (TimeoutError, MemoryError) as error:
            raise UsageError(
                f"{pattern.place}: '{pattern.text}' takes too long on '{name}'. Avoid a repeat inside a repeat."
            ) from error


def _compile(pattern: Pattern) -> Any:
    """Compile with `regex`, which has time-outs but unrolls counted repeats. `re` decides what syntax is valid."""
    text = pattern.text
    if len(text) > _MAX_PATTERN_CHARACTERS:
        raise UsageError(f"{pattern.place}: a pattern is longer than {_MAX_PATTERN_CHARACTERS:,} characters.")
    repeats = math.prod(max(int(count), 1) for count in _REPEAT_COUNT.findall(text))
    if repeats * len(text) > 10 * _MAX_REPEATS or repeats > _MAX_REPEATS or _VERBOSE_FLAG.search(text):
        raise UsageError(f"{pattern.place}: '{text}' has too many counted repeats, or the verbose flag.")
    try:
        with python_warnings.catch_warnings(action="ignore"):
            re.compile(text)
            return regex.compile(text)
    except (regex.error, RecursionError, OverflowError) as error:
        raise re.error(str(error)) from error
