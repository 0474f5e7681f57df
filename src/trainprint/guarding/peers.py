"""How the guards of a job's ranks talk: through the key-value store of torch.distributed.

A collective of the guard's own would hang the job as soon as one rank's guard was off. Here every wait has an end.
"""

import itertools
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from trainprint.recorder import torch_internals

T = TypeVar("T")
PATIENCE_SECONDS = 30.0
_KEYS_KEPT = 16
_GUARDS = itertools.count()


class Peers:
    def __init__(self) -> None:
        # A restarted job may find the keys of its last attempt.
        self._prefix = f"trainprint/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_GUARDS)}"
        self._own_keys: deque[str] = deque()
        self.rank, self.ranks = 0, 1
        self.has_joined = self._has_tried_to_join = False
        self.problem: str | None = None
        """Why this rank no longer waits for the others."""

    def join(self) -> None:
        """Call this before a backward pass. Its all-reduce then makes sure that all have joined before any meets."""
        if not self._has_tried_to_join and dist.is_available() and dist.is_initialized():
            self._has_tried_to_join = True
            self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
            self.has_joined = self.ranks > 1
            self._ask(lambda store: store.add(f"{self._prefix}/members", 1))

    def leave(self) -> None:
        self._ask(lambda store: store.add(f"{self._prefix}/members", -1))
        self.has_joined = False

    def agree(self, name: str, proposal: str) -> str:
        """Return the proposal of whichever rank came first."""
        key = self._key(name, is_own=self.rank == 0)
        return self._ask(lambda store: str(store.compare_set(key, "", proposal).decode())) or proposal

    def post(self, name: str, content: bytes) -> None:
        key = self._key(name, is_own=name != "stop")
        self._ask(lambda store: store.set(key, content))

    def read(self, name: str) -> bytes | None:
        key = self._key(name)
        return self._ask(lambda store: store.get(key) if store.check([key]) else None)

    def meet(self, name: str) -> None:
        """Wait until every rank that is guarded has come here too."""
        if self.problem or not self.has_joined:
            return
        key, began = self._key(name, is_own=self.rank == 0), time.monotonic()
        self._ask(lambda store: store.add(key, 1))
        while self._ask(lambda store: store.add(key, 0) < store.add(f"{self._prefix}/members", 0)):
            if (waited := time.monotonic() - began) > PATIENCE_SECONDS:
                self.problem = f"The other ranks did not reach the same step within {PATIENCE_SECONDS:.0f} s."
                return
            # Thousands of ranks may be asking one server, so a long wait asks ever less often.
            time.sleep(min(0.0002 + waited / 10, 0.1))

    def forget_old_keys(self) -> None:
        while len(self._own_keys) > _KEYS_KEPT:
            self._ask(lambda store: store.delete_key(self._own_keys[0]))
            self._own_keys.popleft()

    def _key(self, name: str, *, is_own: bool = False) -> str:
        key = f"{self._prefix}/{name}"
        if is_own and self.has_joined:
            self._own_keys.append(key)
        return key

    def _ask(self, request: Callable[[Any], T]) -> T | None:
        """The store ends with the process group, or with the rank that serves it. That is no error of the job's."""
        if not (self.has_joined and dist.is_initialized()):
            return None
        try:
            return request(torch_internals.default_store())
        except RuntimeError:
            self.has_joined = False
            return None
