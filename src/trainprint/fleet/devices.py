"""`device=all`: which GPUs a node has, had before, and may use now. All that is known of them comes from nvidia-smi."""

import json
import os
import shutil
import subprocess
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from trainprint.core.errors import DamagedFileError, DeviceUnusableError, UsageError
from trainprint.core.places import Device
from trainprint.core.platform import Platform
from trainprint.core.settings import Settings
from trainprint.core.workload_spec import key_of
from trainprint.store.records import Run, new_id
from trainprint.store.store import Store

_QUERY_SECONDS = 60
# A container sees no process outside it, but does see their memory.
_IDLE_MIB = 1024


@dataclass(frozen=True)
class Gpu:
    name: str
    """As torch numbers it."""
    uuid: str
    pci: str
    used_mib: int


def on_each_device(store: Store, settings: Settings) -> list[Settings]:
    """Return one job for each GPU that the node has or once had, or one for the CPU if it never had any."""
    if settings.device != "all":
        return [settings]
    if settings.engine.ranks > 1:
        raise UsageError("device=all runs each GPU on its own, so it takes no engine.ranks")
    # CUDA's own order is fastest first, and nvidia-smi's is the bus's.
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    store.files.require_writable()
    try:
        gpus = visible_gpus()
    except DeviceUnusableError:
        count = max(1, len(_most_seen(store, settings.node)))
    else:
        count = max(len(gpus), len(_most_seen(store, settings.node)))
        if gpus:
            inventory = json.dumps([asdict(gpu) for gpu in gpus]).encode()
            store.files.create(f"{_folder(settings.node)}/{len(gpus):04}.json", inventory)
    names = [f"cuda:{index}" for index in range(count)] or ["auto"]
    return [settings.model_copy(update={"device": name}) for name in names]


def record_if_device_unavailable(store: Store, settings: Settings) -> Run | None:
    """If the job's GPU is gone or busy, store a run that says so. It outdates the device's earlier passes."""
    try:
        _require_free(store, settings)
    except DeviceUnusableError as error:
        run = Run(
            run=new_id(),
            name=settings.name,
            node=settings.node,
            started=datetime.now(UTC),
            status="unavailable",
            error=str(error),
            workload=settings.identity(),
            platform=Platform(),
            device=Device(settings.device if ":" in settings.device else None),
        )
        store.add_run(run)
        return run
    return None


def forget_devices(store: Store, node: str) -> None:
    for name in store.files.names(_folder(node)):
        store.files.delete(f"{_folder(node)}/{name}")


def visible_gpus() -> list[Gpu]:
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed in ("", "-1") or not shutil.which("nvidia-smi"):
        return []
    rows = _query("gpu", "index", "uuid", "pci.bus_id", "memory.used")
    if allowed is not None:
        wanted = filter(None, map(str.strip, allowed.split(",")))
        rows = [row for word in wanted for row in rows if row[0] == word or row[1].startswith(word)]
    return [
        Gpu(f"cuda:{index}", uuid, pci, int(used) if used.isdecimal() else 0)
        for index, (_, uuid, pci, used) in enumerate(rows)
    ]


def _require_free(store: Store, settings: Settings) -> None:
    if settings.device.partition(":")[0] not in ("auto", "cuda"):
        return
    gpus = visible_gpus()
    if ":" in settings.device:
        needed = [gpu for gpu in gpus if gpu.name == settings.device]
        if not needed and len(before := _most_seen(store, settings.node)) > len(gpus):
            present = {gpu.uuid for gpu in gpus}
            lost = ", ".join(f"{gpu.uuid} at {gpu.pci}" for gpu in before if gpu.uuid not in present)
            raise DeviceUnusableError(f"the node shows {len(gpus)} of the {len(before)} GPUs that it had. Gone: {lost}")
    else:
        needed = gpus if settings.script else gpus[: settings.engine.ranks]
    users = {row[0]: row[1] for row in _query("compute-apps", "gpu_uuid", "pid")} if needed else {}
    for gpu in needed:
        if gpu.uuid in users or gpu.used_mib > _IDLE_MIB:
            sign = f"process {users[gpu.uuid]}" if gpu.uuid in users else f"{gpu.used_mib:,} MiB in use"
            raise DeviceUnusableError(f"{gpu.name} is busy with another job ({sign}), and was left alone")


def _query(subject: str, *fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-{subject}={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_QUERY_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DeviceUnusableError(f"nvidia-smi does not answer: {error}") from error
    rows = [[cell.strip() for cell in line.split(",")] for line in done.stdout.splitlines() if line.strip()]
    if done.returncode or any(len(row) != len(fields) for row in rows):
        raise DeviceUnusableError(f"nvidia-smi fails: {' '.join((done.stdout + done.stderr).split())[:400]}")
    return rows


def _most_seen(store: Store, node: str) -> list[Gpu]:
    names = store.files.names(_folder(node))
    if not names:
        return []
    path = f"{_folder(node)}/{names[-1]}"
    try:
        return [Gpu(**fields) for fields in json.loads(store.read_bytes(path, 1 << 20))]
    except (TypeError, ValueError, RecursionError) as error:
        raise DamagedFileError(f"{store.full_path(path)} is damaged: {error}") from error


def _folder(node: str) -> str:
    return f"devices/{key_of({'node': node})}"
