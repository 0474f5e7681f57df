"""Keeps `prune` away from runs whose verdict is still to come, for as long as this process lives."""

import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Self

from trainprint.core.errors import StoreError
from trainprint.store import claims
from trainprint.store.files import Files
from trainprint.store.records import new_id

RENEWAL_SECONDS = 3600.0
"""`prune` takes a claim that is a day old for a dead writer's, and a rerun or a soak can last longer."""


class Hold:
    def __init__(self, files: Files) -> None:
        self._files, self._owner = files, new_id()
        self._runs: set[str] = set()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._renew_until_ended, daemon=True)

    def __enter__(self) -> Self:
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._renewer.join()
        self._release(self._owner)

    def add(self, run_ids: Collection[str]) -> None:
        with self._lock:
            self._runs.update(run_ids)
            claims.claim_all(self._files, run_ids, self._owner)

    def _renew_until_ended(self) -> None:
        while not self._ended.wait(RENEWAL_SECONDS):
            with self._lock, suppress(StoreError):
                claims.claim_all(self._files, self._runs, owner := new_id())
                self._release(self._owner)
                self._owner = owner

    def _release(self, owner: str) -> None:
        for run_id in self._runs:
            claims.release(self._files, run_id, owner)
