"""Sets aside the evaluations that only one of two runs made in a step, as when a script validates by the clock."""

import pyarrow as pa

_FORWARD = ("input", "activation")
_MODEL_STATE = ("weight", "buffer")
_Row = tuple[str, str, bytes]


def without_lone_evaluations(left: pa.Table, right: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Return the step's two tables without them. If one did affect the training, later rows still differ."""
    ends = [_end_of_state(table) for table in (left, right)]
    if not all(ends):
        return left, right
    # An evaluation in eval mode is recorded after the state of the step before it.
    shared = min(len(left) - ends[0], len(right) - ends[1])
    left, right = left.slice(0, ends[0] + shared), right.slice(0, ends[1] + shared)
    # Any other, such as that of an EMA copy, is recorded in the next step.
    if len(left) > len(right) and _has_extra_forward_pass(left, right):
        return right, right
    if len(right) > len(left) and _has_extra_forward_pass(right, left):
        return left, left
    return left, right


def _end_of_state(table: pa.Table) -> int:
    """Return the position after the state that ends the step, or 0 if the step has no weights."""
    kinds = table["kind"].to_pylist()
    end = next((row + 1 for row in reversed(range(len(kinds))) if kinds[row] not in _FORWARD), 0)
    return end if "weight" in kinds and kinds[end - 1] in (*_MODEL_STATE, "optimizer") else 0


def _has_extra_forward_pass(longer: pa.Table, shorter: pa.Table) -> bool:
    """Say whether `longer` has all the rows of `shorter`, and beyond them only forward passes and other models."""
    own_names = {row[:2] for row in _rows(shorter)}
    wanted, extra = _rows(shorter)[::-1], []
    for row in _rows(longer):
        if wanted and row == wanted[-1]:
            wanted.pop()
        else:
            extra.append(row)
    is_harmless = all(
        kind in _FORWARD or (kind in _MODEL_STATE and (kind, name) not in own_names) for kind, name, _ in extra
    )
    # One more call of a single layer is another path through the model, and no evaluation.
    called = {name.rpartition(":")[0] for kind, name, _ in extra if kind == "input"}
    is_single_layer = any(("activation", module) in own_names for module in called)
    return not wanted and is_harmless and not is_single_layer and any(kind in _FORWARD for kind, *_ in extra)


def _rows(table: pa.Table) -> list[_Row]:
    return list(zip(*(table[column].to_pylist() for column in ("kind", "tensor", "digest")), strict=True))
