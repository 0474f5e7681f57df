"""As much of torch as lists GPUs, for the cards of nvml.c. Like CUDA, it fails while a lost card is visible."""

import os
from pathlib import Path
from types import SimpleNamespace

_cards = [line.split() for line in Path(os.environ["TEST_GPUS"]).read_text().splitlines()]
_wanted = os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("ROCR_VISIBLE_DEVICES"))
if _wanted is not None:
    _names = {name: card for index, card in enumerate(_cards) for name in (str(index), f"GPU-card{card[0]}")}
    _cards = [_names[word] for word in _wanted.split(",") if word in _names]
_cards = [(int(bus), state) for bus, state in _cards if state not in ("forbidden", "not-in-torch")]


def _init():
    if {"lost", "falls", "hangs"} & {state for _, state in _cards}:
        raise RuntimeError("CUDA unknown error")


def _properties(index):
    bus = _cards[index][0]
    return SimpleNamespace(name="H100", uuid=f"card{bus}", pci_domain_id=0, pci_bus_id=bus, pci_device_id=0)


accelerator = SimpleNamespace(
    current_accelerator=lambda: SimpleNamespace(type="cuda"),
    is_available=lambda: bool(_cards),
    device_count=lambda: len(_cards),
)


def get_device_module(_):
    return SimpleNamespace(init=_init, get_device_properties=_properties)
