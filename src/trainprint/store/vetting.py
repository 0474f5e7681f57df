"""Checks files that come from elsewhere. Anybody can compute a checksum, so one proves nothing about the content."""

import functools
import hashlib
import types
import typing
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import ConfigDict, TypeAdapter, ValidationError

from trainprint.core.errors import DamagedFileError
from trainprint.digests.value import DIGEST_BYTES
from trainprint.store import parquet, row_copies
from trainprint.store.columns import Record
from trainprint.store.records import Run
from trainprint.store.store import MAX_RECORD_BYTES, Store, hashed_path, run_path
from trainprint.store.traces import (
    RNG_SCHEMA,
    SETTINGS_SCHEMA,
    TRACE_SCHEMA,
    hashed_rows,
    key_hash,
    rng_line,
    run_fingerprint,
    setting_line,
    trace_name,
)

MAX_NESTING = 32
MAX_TRACE_ROWS = 1 << 31


def vet_fields(record: Record, path: str) -> None:
    kind: type = type(record)
    for name, adapter in _adapters(kind).items():
        value = getattr(record, name)
        try:
            adapter.validate_python([value])
        except ValidationError:
            raise DamagedFileError(f"{path} has a value of the wrong type in '{name}'") from None
        if _is_too_deep(value):
            raise DamagedFileError(f"{path} nests '{name}' more than {MAX_NESTING} deep")


class RunVetter:
    """Hashes each shared file once, however many runs name it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._trace_facts = functools.cache(self._hash_trace)
        self._vet_lines = functools.cache(self._hash_lines)

    def vet(self, run: Run) -> None:
        name = f"run {run.run}"
        vet_fields(run, name)
        content = self._store.read_bytes(run_path(run.run), MAX_RECORD_BYTES)
        if row_copies.differs(content, parquet.decode_bounded(content, name, parquet.MAX_RECORD_ROWS)):
            raise DamagedFileError(f"the columns of {name} and the copy in its footer differ")
        for rank in run.ranks:
            if self._trace_facts(rank.trace) != (rank.fingerprint, rank.tensors):
                raise DamagedFileError(f"the trace of {name} does not hash to the fingerprint of rank {rank.rank}")
            self._vet_lines("rng", rank.rng)
            if rank.step_settings:
                self._vet_lines("step-settings", rank.step_settings)
            if rank.final_state:
                self._trace_facts(rank.final_state)
        if run.fingerprint != run_fingerprint(run.ranks) or (run.complete and not (run.fingerprint or run.guard)):
            raise DamagedFileError(f"the traces of {name} do not hash to its fingerprint")

    def _hash_trace(self, name: str) -> tuple[str, int]:
        path = hashed_path("traces", name)
        fingerprint, sized_rows, count = hashlib.sha256(), hashlib.sha256(), 0
        for batch in self._batches(path, TRACE_SCHEMA, nullable=("norm", "nonfinite")):
            keys = zip(*(batch[column].to_pylist() for column in ("kind", "tensor", "dtype", "shape")), strict=True)
            hashes = b"".join(_key_hash(kind, tensor, dtype, tuple(shape)) for kind, tensor, dtype, shape in keys)
            key_hashes = np.frombuffer(hashes, np.uint8).reshape(len(batch), -1)
            digests = np.frombuffer(b"".join(batch["digest"].to_pylist()), np.uint8).reshape(-1, DIGEST_BYTES)
            fingerprint.update(hashed_rows(batch["step"].to_numpy(), key_hashes, digests))
            sized = pc.or_(batch["norm"].is_valid(), batch["nonfinite"].is_valid())
            sized_rows.update(b"".join(b"%d," % (count + row) for row in pc.indices_nonzero(sized).to_pylist()))
            count += len(batch)
        if trace_name(fingerprint.hexdigest(), sized_rows.digest()) != name:
            raise DamagedFileError(f"the content of {path} does not hash to its name")
        return fingerprint.hexdigest(), count

    def _hash_lines(self, folder: str, name: str) -> None:
        path, hasher = hashed_path(folder, name), hashlib.sha256()
        schema, line = (RNG_SCHEMA, rng_line) if folder == "rng" else (SETTINGS_SCHEMA, setting_line)
        for batch in self._batches(path, schema, nullable=()):
            hasher.update(b"".join(line(*row.values()) for row in batch.to_pylist()))
        if hasher.hexdigest() != name:
            raise DamagedFileError(f"the content of {path} does not hash to its name")

    def _batches(self, path: str, schema: pa.Schema, nullable: tuple[str, ...]) -> Iterator[pa.RecordBatch]:
        with self._store.open_verified(path) as file, parquet.explained(path):
            source = parquet.open_bounded(file, path, max_rows=MAX_TRACE_ROWS)
            if not source.schema_arrow.equals(schema):
                raise DamagedFileError(f"{path} does not have the columns of its kind")
            for batch in parquet.bounded_batches(source):
                if any(batch[column].null_count for column in schema.names if column not in nullable):
                    raise DamagedFileError(f"{path} lacks values")
                yield batch


@functools.lru_cache(maxsize=1 << 16)
def _key_hash(kind: str, tensor: str, dtype: str, shape: tuple[int, ...]) -> bytes:
    return key_hash([kind, tensor, dtype, shape])


@functools.cache
def _adapters(kind: type[Record]) -> dict[str, TypeAdapter[Any]]:
    hints = typing.get_type_hints(kind)
    config = ConfigDict(strict=True, arbitrary_types_allowed=True, revalidate_instances="always")
    # In a list, since pydantic takes no configuration for a bare dataclass.
    lists: dict[str, Any] = {name: types.GenericAlias(list, hints[name]) for name in kind.COLUMNS}
    return {name: TypeAdapter(hint, config=config) for name, hint in lists.items()}


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = (each for each in level if isinstance(each, dict | list))
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return bool(level)
