"""Turns a user's files into the one table that a workload trains on.

Training rows come first, each split in the order of its file. Nothing is null.

Every table:
    split    string                     "train" or "eval"; there may be no "eval" rows
    label    int64                      0 to len(labels) - 1; the training rows have every class, and two or more
Sentences:
    tokens   fixed-size list of int32   `seq_len` ids below `vocabulary_size`; 0 is padding, at the end, and 1 is a
                                        word that the training set lacks
    length   int32                      the ids that are not padding: 1 to `seq_len`
Slots:
    ids      list of int64              the ids of all sparse slots, slot after slot; none is negative
    counts   fixed-size list of int32   how many of them each sparse slot has; may be 0
    dense    fixed-size list of float   all dense values, finite; left out if no dense slot is declared

`describe(table)` reads `name`, `labels` and `vocabulary_size` from the schema's metadata.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel, Field

from trainprint.core.errors import UsageError
from trainprint.core.validation import validated
from trainprint.datasets.files import read_bytes
from trainprint.datasets.prepared import column_values, describe
from trainprint.datasets.sentences import prepare_sentences
from trainprint.datasets.slots import SlotLayout, prepare_slots

__all__ = ["DataRequest", "content_hash", "describe", "prepare", "source_key"]

REVISION = 2
"""Increase this when the same files would give a different table, so that stale cached tables are not used."""

_SAMPLE_FILES = {"sentences": "sentences-{}.tsv", "slots": "clicks-{}.txt"}


@dataclass(frozen=True)
class DataRequest:
    reads: Literal["sentences", "slots"]
    train: Path | None = None
    """None selects the sample that comes with trainprint."""
    eval: Path | None = None
    text_column: str | int | None = None
    """A name, or a position counted from 1."""
    label_column: str | int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The workload's options. Those that do not shape the data are ignored."""


class _SentenceLayout(BaseModel):
    seq_len: int = Field(default=32, gt=0, le=2**20)


def source_key(request: DataRequest) -> str:
    """Hash everything that `prepare` reads, so that equal keys mean equal tables, metadata included."""
    sources = {
        split: [path.suffix.lower(), hashlib.sha256(read_bytes(path)).hexdigest()]
        for split, path in _files(request).items()
    }
    columns = [request.text_column, request.label_column]
    key = [REVISION, request.reads, _name(request), sources, columns, _layout(request).model_dump()]
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()


def prepare(request: DataRequest) -> pa.Table:
    layout = _layout(request)
    if isinstance(layout, SlotLayout):
        return prepare_slots(_files(request), _name(request), layout)
    return prepare_sentences(
        _files(request),
        _name(request),
        text_column=request.text_column,
        label_column=request.label_column,
        seq_len=layout.seq_len,
    )


def content_hash(table: pa.Table) -> str:
    """Hash the numbers that training sees. Names, paths and file formats do not count."""
    description = describe(table)
    digest = hashlib.sha256(json.dumps([len(description.labels), description.vocabulary_size]).encode())
    for name in sorted(table.column_names):
        values = column_values(table, name)
        if name == "split":
            values = values == "train"
        digest.update(json.dumps([name, values.shape]).encode())
        digest.update(values.astype("<f4" if values.dtype.kind == "f" else "<i8").tobytes())
    return digest.hexdigest()


def _files(request: DataRequest) -> dict[str, Path]:
    if request.train is not None:
        return {"train": request.train} | ({} if request.eval is None else {"eval": request.eval})
    if request.eval is not None:
        raise UsageError("data.eval is set, but data.train is not. Set both, or neither to use the sample.")
    folder = Path(str(files("trainprint.data")))
    return {split: folder / _SAMPLE_FILES[request.reads].format(split) for split in ("train", "eval")}


def _name(request: DataRequest) -> str:
    if request.train is None:
        return f"sample-{request.reads}"
    # A file called train.tsv says nothing about its data set, but its folder usually does.
    folder = request.train.absolute().parent.name
    return folder if folder and request.train.stem.lower() == "train" else request.train.stem


def _layout(request: DataRequest) -> SlotLayout | _SentenceLayout:
    if request.reads == "slots" and (request.text_column, request.label_column) != (None, None):
        raise UsageError("Slot files have no columns. Set workload.label_slot, not data.text_column or label_column.")
    if request.reads == "slots":
        return validated(SlotLayout, "workload", request.options)
    return validated(_SentenceLayout, "workload", request.options)
