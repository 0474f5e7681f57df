"""Accelerators are stood in for here, by torch's own queries and a folder laid out as the PCI bus is."""

from types import SimpleNamespace

import pytest
import torch

from trainprint.core.errors import DeviceFaultError, DeviceUnusableError, UsageError
from trainprint.recorder.platform import describe_device
from trainprint.training import devices
from trainprint.training.devices import select_device

NVIDIA_GPU, AMD_ACCELERATOR = ("0x10de", "0x030200"), ("0x1002", "0x120000")
INTEL_GRAPHICS, AMD_GRAPHICS, NVIDIA_BRIDGE = ("0x8086", "0x030000"), ("0x1002", "0x030000"), ("0x10de", "0x060400")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def assemble(*cards, build="cuda", reachable=0):
        for number, (vendor, kind) in enumerate(cards):
            folder = tmp_path / f"0000:{number:02}:00.0"
            folder.mkdir()
            (folder / "vendor").write_text(f"{vendor}\n")
            (folder / "class").write_text(f"{kind}\n")
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: build and torch.device(build))
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: reachable > 0)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: reachable)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)

    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.version, "hip", None)
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)
    return assemble


def test_a_laptop_with_a_cuda_build_uses_its_cpu(machine):
    machine(INTEL_GRAPHICS, AMD_GRAPHICS, NVIDIA_BRIDGE)
    assert select_device("auto").type == "cpu"
    with pytest.raises(UsageError, match="finds no accelerator"):
        select_device("cuda:0")


@pytest.mark.parametrize("card", [NVIDIA_GPU, AMD_ACCELERATOR])
@pytest.mark.parametrize(("build", "cause"), [("cuda", "check the driver"), (None, "built for the CPU")])
def test_a_card_that_torch_cannot_reach_is_never_a_quiet_cpu(machine, card, build, cause):
    machine(card, build=build)
    for setting in ("auto", "cuda"):
        with pytest.raises(DeviceUnusableError, match=f"0000:00:00.0.*{cause}"):
            select_device(setting)
    assert select_device("cpu").type == "cpu"


def test_cards_hidden_on_purpose_leave_the_cpu(machine, monkeypatch):
    machine(NVIDIA_GPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("words", "kind"),
    [("out of memory", DeviceUnusableError), ("uncorrectable ECC error encountered", DeviceFaultError)],
)
def test_a_card_that_fails_its_first_kernel_is_faulty_only_if_it_says_so(machine, monkeypatch, words, kind):
    def fail(*args, **kwargs):
        raise RuntimeError(f"CUDA error: {words}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    machine(NVIDIA_GPU, reachable=1)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(kind, match=f"cuda:0 .*{words}"):
        select_device("auto")


def test_each_rank_takes_its_own_card_unless_one_is_named(machine, monkeypatch):
    machine(build="xpu", reachable=2)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert [str(select_device(setting, 1)) for setting in ("auto", "xpu", "xpu:0")] == ["xpu:1", "xpu:1", "xpu:0"]
    with pytest.raises(UsageError, match="no xpu:2"):
        select_device("auto", 2)
    with pytest.raises(UsageError, match="accelerator here is xpu"):
        select_device("cuda")


def test_a_slurm_task_takes_the_one_card_that_it_sees(machine, monkeypatch):
    machine(reachable=1)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3")
    with pytest.raises(UsageError, match="no cuda:3"):
        select_device("auto", 3)
    monkeypatch.setenv("SLURM_PROCID", "3")
    assert str(select_device("auto", 3)) == "cuda:0"


@pytest.mark.parametrize("setting", ["", "cuda:", "cuda:-1", "auto:1", "gpu 0"])
def test_a_malformed_device_is_refused(setting):
    with pytest.raises(UsageError, match="not a device"):
        select_device(setting)


def test_descriptions(monkeypatch):
    card = SimpleNamespace(name="H100", uuid="ab-12", pci_domain_id=0, pci_bus_id=0x3B, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    expected = {"name": "cuda:3", "model": "H100", "uuid": "ab-12", "pci": "0000:3b:00.0"}
    assert describe_device(torch.device("cuda:3")).to_json() == expected
    assert describe_device(torch.device("cpu")).model
