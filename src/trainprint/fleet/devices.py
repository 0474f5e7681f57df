"""Turns a job into one for each GPU, and keeps it off a GPU that is faulty, missing or busy."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime

from trainprint.core.errors import DeviceFaultError, DeviceUnusableError, UsageError
from trainprint.core.places import DeviceFault
from trainprint.core.platform import Platform
from trainprint.core.settings import Settings
from trainprint.fleet import pci_bus
from trainprint.fleet.gpu_survey import Obstacle, Survey, survey_gpus
from trainprint.launch.gpu_queries import Gpu, list_gpus
from trainprint.store.records import Run, new_id
from trainprint.store.store import Store

# A container sees no process outside it, but does see their memory.
_IDLE_MIB = 1024


@dataclass(frozen=True)
class DeviceJob:
    settings: Settings
    needed: tuple[Gpu, ...] = ()
    """The GPUs that must be idle and sound when the job starts."""
    obstacle: Obstacle | None = None
    """It is set for a job that only reports a device."""

    @property
    def device_name(self) -> str:
        return (self.obstacle and self.obstacle.device.name) or self.settings.device


class NodeDevices:
    """The node's GPUs, which are listed once for all the jobs of a sweep."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._surveys: dict[tuple[str, bool], Survey] = {}

    def jobs_for(self, settings: Settings) -> list[DeviceJob]:
        """Return the job, once for each GPU under `device=all`, and one that reports each GPU that cannot run it."""
        is_all = settings.device == "all"
        if is_all and settings.engine.ranks > 1:
            raise UsageError("device=all runs each GPU on its own, so it takes no engine.ranks")
        if settings.device == "cpu":
            return [DeviceJob(settings)]
        # CUDA's own order is fastest first, and NVML's is the bus's.
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        if (key := (settings.node, is_all)) not in self._surveys:
            self._surveys[key] = survey_gpus(self._store, settings.node, needs_every_gpu=is_all)
        survey = self._surveys[key]
        obstacles = [each for each in survey.obstacles if is_all or each.is_fault or survey.has_failed]
        reports = [DeviceJob(settings, obstacle=each) for each in obstacles]
        blocked = {each.device.name for each in obstacles}
        if is_all:
            jobs = [DeviceJob(_on(settings, gpu.name), (gpu,)) for gpu in survey.visible if gpu.name not in blocked]
            return [*jobs, *reports] or [DeviceJob(_on(settings, "auto"))]
        if ":" in settings.device:
            needed = [gpu for gpu in survey.visible if gpu.name == settings.device]
        else:
            needed = survey.visible if settings.script else survey.visible[: settings.engine.ranks]
        if obstacles and (not needed or any(gpu.name in blocked for gpu in needed)):
            return reports
        return [DeviceJob(settings, tuple(needed)), *reports]

    def record_if_unavailable(self, job: DeviceJob) -> Run | None:
        """If the job cannot run, store a run that says why. It outdates the device's earlier passes."""
        if (obstacle := job.obstacle or self._obstacle_now(job.needed)) is None:
            return None
        run = Run(
            run=new_id(),
            name=job.settings.name,
            node=job.settings.node,
            started=datetime.now(UTC),
            status="unavailable",
            error=obstacle.reason,
            workload=job.settings.identity(),
            platform=Platform(),
            device=obstacle.device,
            device_fault=DeviceFault(obstacle.reason) if obstacle.is_fault else None,
        )
        self._store.add_run(run)
        return run

    def _obstacle_now(self, needed: tuple[Gpu, ...]) -> Obstacle | None:
        cards = [card for survey in self._surveys.values() for card in survey.cards]
        # With a card that hangs, each question would wait for the whole time limit again.
        if needed and cards and not any(card.fault and not card.is_reachable for card in cards):
            try:
                cards = list_gpus("nvml")
            except (DeviceFaultError, DeviceUnusableError) as error:
                return Obstacle.of_error(error)
        for gpu in needed:
            # A MIG slice has no such card: what runs on the other slices does not make it busy.
            card = next((card for card in cards if card.uuid == gpu.uuid), Gpu())
            if card.fault:
                return Obstacle(gpu.describe(card.fault), gpu.device, is_fault=True)
            used_mib = card.used_mib or (pci_bus.amd_memory_in_use_mib(gpu.pci) if gpu.pci else 0)
            if card.processes or used_mib > _IDLE_MIB:
                sign = f"process {card.processes[0]}" if card.processes else f"{used_mib:,} MiB in use"
                return Obstacle(f"{gpu.name} is busy with another job ({sign}), and was left alone", gpu.device)
        return None


def _on(settings: Settings, device: str | None) -> Settings:
    return settings.model_copy(update={"device": device})
