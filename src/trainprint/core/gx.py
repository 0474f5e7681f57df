"""Runs Great Expectations on a table. No other module imports it."""

import functools
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainprint.core.errors import UsageError, did_you_mean
from trainprint.core.imports import quick_imports
from trainprint.core.offline import switch_off_telemetry

if TYPE_CHECKING:
    import pandas as pd

Expectation = Mapping[str, Any]
"""A `type`, such as expect_column_values_to_be_between, with its arguments."""


@dataclass(frozen=True)
class Outcome:
    table: str
    expectation: str
    arguments: dict[str, Any]
    success: bool
    observed: str

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        return f"{self.expectation}({arguments}) on the {self.table} table: {self.observed}"


@functools.cache
def load() -> Any:
    """Import the library. That takes seconds, so call this early, while something else is starting too."""
    switch_off_telemetry()
    with quick_imports(), warnings.catch_warnings(action="ignore"):
        import great_expectations
    logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
    return great_expectations


def within(column: str, low: float, high: float) -> list[Expectation]:
    """Expect a column to lie in a range. Without the test for nulls, NaN would be within any range."""
    return [
        {"type": "expect_column_values_to_not_be_null", "column": column},
        {"type": "expect_column_values_to_be_between", "column": column, "min_value": low, "max_value": high},
    ]


def build(expectation: Expectation) -> Any:
    """Build an expectation, or raise UsageError if the library does not know or accept it."""
    known = _expectation_classes()
    arguments = dict(expectation)
    kind = str(arguments.pop("type", None))
    if kind not in known:
        raise UsageError(f"there is no expectation of type '{kind}'.{did_you_mean(kind, known)}")
    try:
        return known[kind](**arguments)
    except Exception as error:
        raise UsageError(f"the expectation {kind} is not valid: {' '.join(str(error).split())}") from error


def validate(
    table: str, frame: "pd.DataFrame", expectations: Sequence[Expectation], *, may_be_empty: bool = False
) -> list[Outcome]:
    """Return one outcome for each expectation, in order. One that could not be evaluated has failed."""
    library = load()
    suite = library.ExpectationSuite(name=table)
    # Past add_expectation, which would merge two expectations of one column.
    suite.expectations = [build({**each, "meta": {"position": place}}) for place, each in enumerate(expectations)]
    with warnings.catch_warnings(action="ignore"):
        results = _batch_definition().get_batch(batch_parameters={"dataframe": frame}).validate(suite).results
    by_position = {result.expectation_config.meta["position"]: result for result in results}
    outcomes = []
    for position, expectation in enumerate(expectations):
        result = by_position.get(position)
        arguments = {name: value for name, value in expectation.items() if name != "type"}
        success, observed = (False, "not evaluated") if result is None else _read(result, may_be_empty)
        outcomes.append(Outcome(table, expectation["type"], arguments, success, observed))
    return outcomes


def _read(result: Any, may_be_empty: bool) -> tuple[bool, str]:
    details = result.result
    if not details and not result.success:
        reports = [result.exception_info, *result.exception_info.values()]
        messages = [report.get("exception_message") for report in reports if hasattr(report, "get")]
        return False, next(filter(None, messages), "not evaluated")
    # The library passes a condition that selects no row, and a column of nulls.
    if "element_count" in details and details["element_count"] - (details.get("missing_count") or 0) == 0:
        return may_be_empty and bool(result.success), "there was no value to test"
    if "observed_value" in details:
        return bool(result.success), f"it is {details['observed_value']}"[:200]
    if details.get("unexpected_count"):
        such_as = ", ".join(map(str, details.get("partial_unexpected_list", [])[:2]))
        return bool(result.success), f"{details['unexpected_count']} of {details['element_count']} fail: {such_as}"[
            :300
        ]
    return bool(result.success), f"{details.get('element_count', 'all')} pass, none fails"


@functools.cache
def _expectation_classes() -> dict[str, Any]:
    classes = [kind for name, kind in vars(load().expectations).items() if name.startswith("Expect")]
    return {kind.expectation_type: kind for kind in classes if getattr(kind, "expectation_type", None)}


@functools.cache
def _batch_definition() -> Any:
    context = load().get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}
    asset = context.data_sources.add_pandas("trainprint").add_dataframe_asset("table")
    return asset.add_batch_definition_whole_dataframe("whole")
