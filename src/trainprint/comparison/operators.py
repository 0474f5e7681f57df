"""Lines up the operators of two replays, finds the first whose output differs, and says why if it is not at fault."""

import difflib
from dataclasses import dataclass
from typing import Any

from trainprint.store.operators import Operators

Row = dict[str, Any]
_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "optimizer": "the optimizer"}
_MAX_NAMED = 3


@dataclass(frozen=True)
class Suspect:
    position: int
    other_position: int
    output: int
    actual: Row
    expected: Row


class Alignment:
    """Other software may run other operators. Those that both sides ran still line up."""

    def __init__(self, actual: Operators, expected: Operators) -> None:
        self._actual, self._expected = actual, expected
        names = [[row["operator"] for row in side] for side in (actual, expected)]
        spans = [("equal", 0, len(actual), 0, len(expected))]
        if names[0] != names[1]:
            spans = list(difflib.SequenceMatcher(None, names[0], names[1], autojunk=False).get_opcodes())
        self._pairs = [
            pair
            for tag, start, end, other_start, other_end in spans
            if tag == "equal"
            for pair in zip(range(start, end), range(other_start, other_end), strict=True)
        ]
        self._gaps = [(range(*span[1:3]), range(*span[3:5])) for span in spans if span[0] != "equal"]

    def first_suspect(self) -> Suspect | None:
        for position, other_position in self._pairs:
            one, other = self._actual[position], self._expected[other_position]
            for output, pair in enumerate(zip(one["outputs"], other["outputs"], strict=False)):
                if pair[0]["digest"] != pair[1]["digest"]:
                    return Suspect(position, other_position, output, one, other)
        return None

    def why_not_at_fault(self, suspect: Suspect) -> str | None:
        """Return None if the operator was given the same tensors and other arguments on both sides."""
        one, other = suspect.actual, suspect.expected
        if _tensors(one["inputs"]) != _tensors(other["inputs"]):
            return self.other_operators(suspect) or (
                f"{describe_place(one)} is the first whose output differs, but its input differs already, and no "
                "traced operator made it so: it changed in memory, in a collective, outside torch, or in an earlier "
                "step."
            )
        if arguments := _unequal_arguments(one, other):
            return f"{describe_place(one)} is given other arguments: {arguments}."
        if one["generator"] != other["generator"]:
            return f"{describe_place(one)} draws random numbers from a generator whose state differs."
        return None

    def other_operators(self, suspect: Suspect | None) -> str | None:
        """Name the operators that only one side called on the way to the suspect, or else anywhere in the step."""
        gaps = [gap for gap in self._gaps if suspect is None or gap[0].stop <= suspect.position]
        feeding = [gap for gap in gaps if suspect and self._feeds(gap, suspect)]
        if not feeding and suspect and (views := self._other_views(suspect)):
            return views
        # One that only reads a value, as for a log, changes nothing.
        computing = [gap for gap in gaps if any(row["outputs"] for rows in self._rows_of(gap) for row in rows)]
        if not (chosen := feeding or (computing[-1:] if suspect else computing)):
            return None
        own, other = (describe_place(rows[0]) if rows else None for rows in self._rows_of(chosen[0]))
        return _other_calls(own, other)

    def _rows_of(self, gap: tuple[range, range]) -> tuple[Operators, Operators]:
        return [self._actual[each] for each in gap[0]], [self._expected[each] for each in gap[1]]

    def _feeds(self, gap: tuple[range, range], suspect: Suspect) -> bool:
        read = [{tensor["digest"] for tensor in row["inputs"]} for row in (suspect.actual, suspect.expected)]
        written = {tensor["digest"] for rows in self._rows_of(gap) for row in rows for tensor in row["outputs"]}
        return not written.isdisjoint(read[0] ^ read[1])

    def _other_views(self, suspect: Suspect) -> str | None:
        """A view computes nothing and has no row, but decides which elements the next operator reads."""
        for position, other_position in reversed(self._pairs):
            rows = (self._actual[position], self._expected[other_position])
            if position <= suspect.position and all("views" in row for row in rows):
                own, other = ([view[0] for view in row["views"]] for row in rows)
                if own != other:
                    return _other_calls(_first_lone_view(rows[0], other), _first_lone_view(rows[1], own))
        return None


def describe_place(row: Row) -> str:
    module = f" of '{row['module']}'" if row["module"] else ""
    source = f" ({row['source']})" if row["source"] else ""
    return f"{row['operator']}, in {_PHASES[row['phase']]}{module}{source},"


def unequal_conditions(suspect: Suspect) -> list[str]:
    """Name the layouts and global flags that differ. They may choose another kernel, which rounds otherwise."""
    own, others = (row.get("conditions", {}) for row in (suspect.actual, suspect.expected))
    return [name for name in own if others.get(name, own[name]) != own[name]]


def is_same_computation(suspect: Suspect) -> bool:
    """Say whether only the hardware is left to explain a suspect whose tensors and arguments are equal."""
    rows = (suspect.actual, suspect.expected)
    # An extension's operator may read any setting.
    is_known = all(row["operator"].startswith("aten.") and row.get("is_fully_read") for row in rows)
    return is_known and rows[0]["conditions"] == rows[1]["conditions"]


def _tensors(described: list[Row]) -> list[tuple[Any, ...]]:
    return [(tensor["digest"], tensor["dtype"], tensor["shape"]) for tensor in described]


def _unequal_arguments(one: Row, other: Row) -> str:
    own, others = one.get("arguments", {}), other.get("arguments", {})
    unequal = [name for name in own if others.get(name, own[name]) != own[name]]
    return "; ".join(
        f"{name} is {own[name]} here, and {others[name]} in the other run" for name in unequal[:_MAX_NAMED]
    )


def _first_lone_view(row: Row, others: list[str]) -> str | None:
    lone = (f"{call}{f' ({source})' if source else ''}," for call, source in row["views"] if call not in others)
    return next(lone, None)


def _other_calls(own: str | None, other: str | None) -> str:
    if own and other:
        return f"The runs call different operators: this one calls {own} where the other calls {other.rstrip(',')}."
    if own or other:
        who = "this one" if own else "the other"
        return f"The runs call different operators: only {who} calls {(own or other or '').rstrip(',')}."
    return "The runs take the same views of their tensors in another order."
