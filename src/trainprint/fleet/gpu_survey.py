"""Sorts a node's GPUs into those that can be checked, those that are faulty, and those that cannot be judged.

NVML knows the health of NVIDIA's cards, torch knows what a training can use, and the store and the PCI bus know what
the node should have.
"""

import os
from dataclasses import dataclass, field, replace

from trainprint.core.errors import DeviceFaultError, DeviceUnusableError
from trainprint.core.places import Device
from trainprint.core.progress import announce
from trainprint.fleet import pci_bus
from trainprint.fleet.inventory import read_inventory, write_inventory
from trainprint.launch.gpu_queries import VISIBILITY_VARIABLES, Gpu, are_gpus_hidden, list_gpus
from trainprint.store.store import Store


@dataclass(frozen=True)
class Obstacle:
    """Why a device is not trained on."""

    reason: str
    device: Device = field(default_factory=Device)
    is_fault: bool = False
    """The hardware is to blame, so the node is to be drained."""

    @classmethod
    def of_fault(cls, gpu: Gpu) -> "Obstacle":
        return cls(gpu.describe(gpu.fault), gpu.device, is_fault=True)

    @classmethod
    def of_error(cls, error: DeviceFaultError | DeviceUnusableError) -> "Obstacle":
        return cls(str(error), is_fault=isinstance(error, DeviceFaultError))


@dataclass(frozen=True)
class Survey:
    cards: list[Gpu] = field(default_factory=list)
    """As NVML lists them."""
    visible: list[Gpu] = field(default_factory=list)
    """As torch lists them."""
    obstacles: list[Obstacle] = field(default_factory=list)
    has_failed: bool = False
    """The GPUs could not be listed. An obstacle says why."""


def survey_gpus(store: Store, node: str, *, needs_every_gpu: bool) -> Survey:
    """Look at the node's GPUs. Unless `needs_every_gpu`, torch is not loaded on a node that seems to have none."""
    is_hidden, allowed_count = are_gpus_hidden(), _allowed_count()
    inventory = [] if is_hidden else read_inventory(store, node)
    cards: list[Gpu] = []
    allowed: list[Gpu] = []
    visible: list[Gpu] = []
    failures: list[Obstacle] = []
    try:
        cards = [] if is_hidden else list_gpus("nvml")
        allowed = _allow_only_reachable(cards)
        if any(card.is_reachable for card in cards) if cards else needs_every_gpu or inventory:
            visible = list_gpus("torch")
    except (DeviceFaultError, DeviceUnusableError) as error:
        failures.append(Obstacle.of_error(error))

    seen = [gpu for gpu in cards or visible if gpu.uuid or gpu.pci]
    missing = [gpu for gpu in inventory if not any(map(gpu.is_same_card, seen))]
    # Another machine may have had this name, as happens in a cloud. Its cards are not this one's.
    is_same_machine = _identities(seen) <= _identities(inventory)
    gone = [gpu for gpu in missing if is_same_machine and gpu.pci and pci_bus.has_left_the_bus(gpu.pci)]
    faulty = _faulty(cards, visible, gone, missing)
    obstacles = [*map(Obstacle.of_fault, faulty), *failures]
    if failures or not (needs_every_gpu or cards):
        return Survey(cards, visible, obstacles, has_failed=bool(failures))

    like_cards = [Gpu(pci=each) for each in pci_bus.addresses_of_like_cards({gpu.pci for gpu in seen if gpu.pci})]
    total = max(len(inventory), len(like_cards), len(seen))
    is_whole_node = allowed_count is None or allowed_count >= total
    unseen = [(gpu, "is hidden from torch: check its build and the driver") for gpu in allowed]
    if is_whole_node:
        unseen += [(gpu, "was here before, and the driver no longer shows it") for gpu in missing]
        unseen += [(gpu, "is not shown by the driver") for gpu in like_cards]
    elif needs_every_gpu and len(visible) < total:
        announce(f"this job was given {len(visible)} of the node's {total} GPUs, and checks only those")
    accounted = [*visible, *faulty]
    for gpu, why in unseen:
        if not any(map(gpu.is_same_card, accounted)):
            obstacles.append(Obstacle(gpu.describe(why), gpu.device))
            accounted.append(gpu)
    if len(seen) > len(inventory) or (is_whole_node and len(seen) == len(inventory) and not is_same_machine):
        write_inventory(store, node, seen)
        # A card that was replaced by another is not missing.
        obstacles = [each for each in obstacles if each.device not in [gpu.device for gpu in missing]]
    return Survey(cards, visible, obstacles)


def _identities(gpus: list[Gpu]) -> set[tuple[str | None, str | None]]:
    return {(gpu.uuid, gpu.pci) for gpu in gpus}


def _faulty(cards: list[Gpu], visible: list[Gpu], gone: list[Gpu], missing: list[Gpu]) -> list[Gpu]:
    """Return the faulty cards, under torch's names where it has any."""
    faulty = [
        replace(card, name=next((gpu.name for gpu in visible if gpu.is_same_card(card)), None))
        for card in cards
        if card.fault and (card.uuid or card.pci)
    ]
    # NVML cannot say which card it has lost, but the inventory can.
    nameless = [card for card in cards if card.fault and not (card.uuid or card.pci)]
    if nameless and len(nameless) == len(missing):
        return faulty + [replace(gpu, fault=card.fault) for gpu, card in zip(missing, nameless, strict=True)]
    lost = [replace(gpu, fault="has fallen off the bus") for gpu in gone]
    return faulty + lost + (nameless if len(nameless) > len(lost) else [])


def _allowed_count() -> int | None:
    """Return how many GPUs this job may use, or None for all. It is 0 where only the scheduler knows how many."""
    if counts := [len(os.environ[name].split(",")) for name in VISIBILITY_VARIABLES if name in os.environ]:
        return min(counts)
    is_scheduled = "SLURM_JOB_ID" in os.environ or "KUBERNETES_SERVICE_HOST" in os.environ
    return 0 if is_scheduled or os.environ.get("NVIDIA_VISIBLE_DEVICES", "all") != "all" else None


def _allow_only_reachable(cards: list[Gpu]) -> list[Gpu]:
    """Return the cards that this job may use, and hide the lost ones from CUDA, which would otherwise start on none."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    words = [str(card.index) for card in cards] if setting is None else list(filter(None, setting.split(",")))
    allowed = [
        card
        for word in map(str.strip, words)
        for card in cards
        if card.is_reachable and (word == str(card.index) or card.label.startswith(word))
    ]
    if any(card.fault and not card.is_reachable for card in cards) and "MIG-" not in (setting or ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(card.label for card in allowed)
    return allowed
