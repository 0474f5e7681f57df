"""Caches prepared data in the store, keyed by a hash of its source files and options."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow as pa

from trainprint.core.errors import DamagedFileError
from trainprint.core.settings import Settings
from trainprint.datasets.prepare import DataRequest, content_hash, prepare, source_key
from trainprint.store import parquet
from trainprint.store.store import Store, hashed_path


@dataclass(frozen=True)
class PreparedData:
    content: bytes = field(repr=False)
    """The table as a Parquet file."""
    content_hash: str


def prepared_data(settings: Settings, store: Store, validate: Callable[[pa.Table], None]) -> PreparedData | None:
    """Load the job's data from the cache, or prepare, validate and cache it. Return None for synthetic data."""
    workload, data = settings.workload, settings.data
    if workload is None or workload.reads is None:
        return None
    request = DataRequest(workload.reads, data.train, data.eval, data.text_column, data.label_column, workload.options)
    # The expectations are part of the key, since a cached table is not validated again.
    key = json.dumps([source_key(request), settings.expectations.data], sort_keys=True)
    path = hashed_path("data", hashlib.sha256(key.encode()).hexdigest())
    try:
        table, cached = store.read_table(path), True
    except DamagedFileError:
        table, cached = prepare(request), False
        validate(table)
    content = parquet.encode(table, keep_arrow_schema=True)
    if not cached:
        store.files.delete(path)
        store.files.create(path, content)
    return PreparedData(content, content_hash(table)[:16])
