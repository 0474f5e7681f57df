"""A workload's baselines, as a numbered series of files.

Each file gives every platform's baseline after one move. A move creates the next number exclusively, so of several
writers that saw the same state, exactly one moves it. Each move also leaves an empty receipt in another folder, which
shows if the move is lost.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from trainprint.core.errors import DamagedFileError, StoreError, UsageError
from trainprint.core.node_names import user_name
from trainprint.core.platform import Platform
from trainprint.core.workload_spec import WorkloadSpec
from trainprint.store import claims
from trainprint.store.move_files import encode_move, read_state
from trainprint.store.move_files import move_path as move_path
from trainprint.store.records import Baseline, Run
from trainprint.store.store import Store, run_path

RECEIPTS = "receipts"
_MOVE_FILE = re.compile(r"(\d{6,})\.parquet")


@dataclass(frozen=True)
class Baselines:
    """The state of one workload after move `number`."""

    store: Store
    key: str
    number: int
    current: list[Baseline]

    @classmethod
    def of(cls, store: Store, workload: WorkloadSpec) -> Self:
        return cls.at(store, workload.key)

    @classmethod
    def at(cls, store: Store, key: str, number: int | None = None) -> Self:
        """Read the state after move `number`, or by default the newest state."""
        if number is None:
            number = max(move_numbers(store, key), default=0)
        rows = read_state(store, key, number) if number else []
        return cls(store, key, number, [row for row in rows if row.action != "rollback"])

    def nearest(self, platform: Platform) -> Baseline | None:
        """Return the baseline whose platform differs in the fewest fields, and of those the newest."""
        return min(
            self.current,
            key=lambda known: (len(known.platform.changes_to(platform)), -known.number),
            default=None,
        )

    def move(self, run: Run, platform: Platform, *, action: str, provisional: bool, reason: str) -> Baseline | None:
        """Make `run` the baseline of `platform`. Return None if another writer moved first."""
        assert run.unfit_as_baseline is None and run.fingerprint is not None
        baseline = Baseline(
            workload=run.workload,
            platform=platform,
            name=run.name,
            run=run.run,
            fingerprint=run.fingerprint,
            node=run.node,
            provisional=provisional,
            action=action,
            reason=reason,
            moved=datetime.now(UTC),
            number=self.number + 1,
            by=user_name(),
        )
        others = [
            # Platforms that share a run share the confidence in it.
            replace(known, provisional=False) if known.run == run.run and not provisional else known
            for known in self.current
            if known.platform.changes_to(platform)
        ]
        with claims.claimed(self.store.files, run.run):
            if not self.store.files.exists(run_path(run.run)):
                raise DamagedFileError(f"{self.store.full_path(run_path(run.run))} is missing")
            return baseline if self.publish([*others, baseline]) else None

    def publish(self, state: list[Baseline]) -> bool:
        files, number = self.store.files, self.number + 1
        if not files.create(move_path(self.key, number), encode_move(self.store, self.key, number, state)):
            return False
        # The baseline has moved, with a receipt or without one.
        with suppress(StoreError):
            files.create(f"{RECEIPTS}/{self.key}/{number}", b"")
            # No verdict moves a baseline after a loss, so a person has decided that this move replaces the lost ones.
            for later in receipt_numbers(self.store, self.key):
                if later > number and not files.exists(move_path(self.key, later)):
                    files.delete(f"{RECEIPTS}/{self.key}/{later}")
        return True


def workload_keys(store: Store) -> list[str]:
    return [name for name in store.files.names("baselines") if re.fullmatch(r"[0-9a-f]{24}", name)]


def move_numbers(store: Store, key: str) -> list[int]:
    matches = (_MOVE_FILE.fullmatch(name) for name in store.files.names(f"baselines/{key}"))
    return sorted(int(match[1]) for match in matches if match)


def receipt_numbers(store: Store, key: str) -> list[int]:
    return [int(name) for name in store.files.names(f"{RECEIPTS}/{key}") if name.isdecimal()]


def all_baselines(store: Store) -> tuple[list[Baseline], list[DamagedFileError]]:
    """Return the baselines that can be read, and an error for each workload whose baselines cannot."""
    baselines, damage = [], []
    for key in workload_keys(store):
        try:
            baselines += Baselines.at(store, key).current
        except DamagedFileError as error:
            damage.append(error)
    return baselines, damage


def promote(store: Store, run: Run, reason: str) -> Baseline:
    """Make `run` the baseline of its workload and platform. This works even if the last move is damaged."""
    if run.unfit_as_baseline:
        raise UsageError(f"run {run.run} cannot be a baseline: {run.unfit_as_baseline}")
    store.verify_traces(run)
    while True:
        state = _last_readable(store, run.workload.key)
        if baseline := state.move(run, run.platform, action="promote", provisional=False, reason=reason):
            return baseline


def _last_readable(store: Store, key: str) -> Baselines:
    numbers = move_numbers(store, key)
    for number in reversed(numbers):
        try:
            return replace(Baselines.at(store, key, number), number=numbers[-1])
        except DamagedFileError:
            continue
    return Baselines(store, key, max(numbers, default=0), [])
