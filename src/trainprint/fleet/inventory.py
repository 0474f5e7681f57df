"""The GPUs that a node has had, kept in the store so that one which disappears is missed."""

import json

from trainprint.core.errors import DamagedFileError
from trainprint.core.workload_spec import key_of
from trainprint.launch.gpu_queries import Gpu
from trainprint.store.store import Store


def read_inventory(store: Store, node: str) -> list[Gpu]:
    """Return the largest set of GPUs that the node has shown since it was last cleared."""
    names = store.files.names(_folder(node))
    if not names:
        return []
    path = f"{_folder(node)}/{names[-1]}"
    try:
        return [
            Gpu(uuid=fields["uuid"].removeprefix("GPU-") or None, pci=_short_address(fields["pci"]))
            for fields in json.loads(store.read_bytes(path, 1 << 20))
        ]
    except (TypeError, ValueError, KeyError, AttributeError, RecursionError) as error:
        raise DamagedFileError(f"{store.full_path(path)} is damaged: {error}") from error


def write_inventory(store: Store, node: str, gpus: list[Gpu]) -> None:
    # The first release reads these files too, and needs exactly these fields.
    cards = [
        {"name": f"cuda:{index}", "uuid": f"GPU-{gpu.uuid or ''}", "pci": gpu.pci or "", "used_mib": 0}
        for index, gpu in enumerate(gpus)
    ]
    path = f"{_folder(node)}/{len(gpus):04}.json"
    store.files.delete(path)
    store.files.create(path, json.dumps(cards).encode())


def forget_inventory(store: Store, node: str) -> None:
    for name in store.files.names(_folder(node)):
        store.files.delete(f"{_folder(node)}/{name}")


def _short_address(address: str) -> str | None:
    """Write a PCI address as Linux does. The first release stored nvidia-smi's, such as 00000000:3B:00.0."""
    domain, colon, rest = address.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}" if colon else None


def _folder(node: str) -> str:
    return f"devices/{key_of({'node': node})}"
