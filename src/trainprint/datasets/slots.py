"""Reads click-through data: one sample a line, as `slot:value` tokens separated by spaces."""

import math
from array import array
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from trainprint.core.errors import UsageError, did_you_mean
from trainprint.core.files import bad_line
from trainprint.core.text import quote
from trainprint.datasets.files import read_data_text
from trainprint.datasets.prepared import Description, fixed_size_lists, with_description

MAX_IDS_PER_SLOT = 10_000
_FLOAT32_MAX = float(np.finfo(np.float32).max)

SlotName = Annotated[str, StringConstraints(pattern=r"^[^\s:]+$")]
DenseSlot = Annotated[str, StringConstraints(pattern=r"^[^\s:]+:[1-9]\d{0,3}$")]


class SlotLayout(BaseModel):
    """Declares which slots to read. All others are skipped."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    label_slot: SlotName
    sparse_slots: tuple[SlotName, ...] = Field(min_length=1, max_length=1_000)
    dense_slots: tuple[DenseSlot, ...] = Field(max_length=1_000)
    """Each as `name:size`."""

    @property
    def dense_sizes(self) -> dict[str, int]:
        return {name: int(size) for name, size in (slot.split(":") for slot in self.dense_slots)}

    @model_validator(mode="after")
    def _require_distinct_names(self) -> Self:
        names = [self.label_slot, *self.sparse_slots, *(slot.split(":")[0] for slot in self.dense_slots)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the slot {repeated[0]!r} is declared twice")
        return self


def prepare_slots(files: dict[str, Path], name: str, layout: SlotLayout) -> pa.Table:
    parts = [_read_split(split, path, layout) for split, path in files.items()]
    return with_description(pa.concat_tables(parts), Description(name, ["0", "1"]))


def _read_split(split: str, path: Path, layout: SlotLayout) -> pa.Table:
    labels, ids, counts, dense = array("q"), array("q"), array("i"), array("f")
    dense_sizes = layout.dense_sizes
    seen: set[str] = set()
    for number, line in enumerate(read_data_text(path).split("\n"), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            slots = _split_line(line)
            labels.append(_label(slots, layout.label_slot))
            for slot in layout.sparse_slots:
                values = _ids(slot, slots.get(slot, []))
                ids.extend(values)
                counts.append(len(values))
            for slot, size in dense_sizes.items():
                dense.extend(_floats(slot, slots[slot], size) if slot in slots else [0.0] * size)
        except ValueError as error:
            raise bad_line(path, number, str(error)) from error
        seen.update(slots)
    _require_declared_slots(path, layout, seen)
    if len(set(labels)) < 2:
        raise UsageError(f"{path}: every '{layout.label_slot}' is {labels[0]}. AUC needs samples of both classes.")
    count_matrix = np.array(counts, np.int32).reshape(len(labels), -1)
    offsets = np.concatenate([[0], count_matrix.sum(axis=1).cumsum()]).astype(np.int32)
    columns = {
        "split": pa.repeat(split, len(labels)),
        "label": pa.array(np.array(labels, np.int64)),
        "ids": pa.ListArray.from_arrays(offsets, np.array(ids, np.int64)),
        "counts": fixed_size_lists(count_matrix),
    }
    if dense_sizes:
        columns["dense"] = fixed_size_lists(np.array(dense, np.float32).reshape(len(labels), -1))
    return pa.table(columns)


def _split_line(line: str) -> dict[str, list[str]]:
    slots: dict[str, list[str]] = {}
    for token in line.split():
        slot, _, value = token.partition(":")
        if not slot or not value:
            raise ValueError(f"{quote(token)} is not of the form slot:value.")
        slots.setdefault(slot, []).append(value)
    return slots


def _label(slots: dict[str, list[str]], slot: str) -> int:
    if slot not in slots:
        raise ValueError(f"no '{slot}' slot, which holds the label (workload.label_slot).{did_you_mean(slot, slots)}")
    if slots[slot] not in (["0"], ["1"]):
        raise ValueError(f"the label '{slot}' must be one 0 or 1, not {quote(' '.join(slots[slot]))}.")
    return int(slots[slot][0])


def _ids(slot: str, values: list[str]) -> list[int]:
    if len(values) > MAX_IDS_PER_SLOT:
        raise ValueError(f"the slot '{slot}' has {len(values):,} ids; the limit is {MAX_IDS_PER_SLOT:,}.")
    for value in values:
        if not value.isdecimal() or len(value) > 20 or int(value) >= 2**64:
            raise ValueError(f"the sparse slot '{slot}' takes whole numbers from 0 to 2^64 - 1, not {quote(value)}.")
    # Feature hashes are often unsigned 64-bit numbers. Their top bit is dropped, as tensors are signed.
    return [int(value) % 2**63 for value in values]


def _floats(slot: str, values: list[str], size: int) -> list[float]:
    if len(values) != size:
        raise ValueError(f"the dense slot '{slot}' has {len(values)} values, but is declared with {size}.")
    numbers = []
    for value in values:
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not abs(number) <= _FLOAT32_MAX:
            raise ValueError(f"the dense slot '{slot}' takes finite numbers, not {quote(value)}.")
        numbers.append(number)
    return numbers


def _require_declared_slots(path: Path, layout: SlotLayout, seen: set[str]) -> None:
    if not seen:
        raise UsageError(f"{path} has no samples.")
    undeclared = sorted(seen - {layout.label_slot, *layout.sparse_slots, *layout.dense_sizes})
    for option, slots in (("sparse_slots", layout.sparse_slots), ("dense_slots", tuple(layout.dense_sizes))):
        for slot in slots:
            if slot not in seen:
                raise UsageError(
                    f"{path}: the slot '{slot}' is declared in workload.{option}, but is on no line."
                    f"{did_you_mean(slot, undeclared)}"
                )
