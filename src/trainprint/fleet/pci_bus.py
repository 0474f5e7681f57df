"""Reads the PCI bus, which shows all of a node's cards even to a job or container that was given only some."""

from contextlib import suppress
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")


def has_left_the_bus(address: str) -> bool:
    """Tell whether the bus has no card at the address, or one that no longer answers. A sandbox shows no bus."""
    folder = PCI_DEVICES / address
    if not folder.exists():
        return any(PCI_DEVICES.glob("*"))
    # Where no card answers, the bus reads all ones. Only the vendor of a virtual function does so too.
    with suppress(OSError), (folder / "config").open("rb", buffering=0) as config:
        return config.read(16) == b"\xff" * 16
    return False


def addresses_of_like_cards(addresses: set[str]) -> list[str]:
    """Return every card of the same models as those given, except those that are set aside for a virtual machine."""

    def model(address: str) -> tuple[str, str]:
        return _read(address, "vendor"), _read(address, "device")

    models = {model(address) for address in addresses} - {("", "")}
    return [
        folder.name
        for folder in sorted(PCI_DEVICES.glob("*"))
        if model(folder.name) in models and (folder / "driver").resolve().name != "vfio-pci"
    ]


def amd_memory_in_use_mib(address: str) -> int:
    used = _read(address, "mem_info_vram_used")
    return int(used) >> 20 if used.isdecimal() else 0


def _read(address: str, name: str) -> str:
    with suppress(OSError):
        return (PCI_DEVICES / address / name).read_text().strip()
    return ""
