"""The process that asks a driver for its GPUs: `python -m trainprint.launch.gpu_listing nvml|torch FILE`.

Any call into a driver may never return, so each finding is appended to FILE at once, as a line of JSON.
gpu_queries.py starts this process and reads those lines.
"""

import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

Report = Callable[..., None]


def list_through_torch(report: Report) -> None:
    """Report the devices that a training can use, under torch's names for them."""
    import torch

    report(has_begun=True)
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.accelerator.is_available():
        return
    module = torch.get_device_module(accelerator)
    if hasattr(module, "init"):
        # Until now the count is NVML's, which includes cards that CUDA cannot use.
        module.init()
    for index in range(torch.accelerator.device_count()):
        found = module.get_device_properties(index) if hasattr(module, "get_device_properties") else None
        address: list[Any] = [getattr(found, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
        report(
            index=index,
            name=f"{accelerator.type}:{index}",
            model=getattr(found, "name", None),
            uuid=str(found.uuid) if found and hasattr(found, "uuid") else None,
            pci=None if None in address else _pci_address(*address),
        )


def list_through_nvml(report: Report) -> None:
    """Report each of NVIDIA's cards, whatever CUDA_VISIBLE_DEVICES says."""
    import pynvml

    report(has_begun=True)
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return
    # One card that hangs must not hide the others.
    threads = [threading.Thread(target=_examine, args=(index, report)) for index in range(pynvml.nvmlDeviceGetCount())]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _examine(index: int, report: Report) -> None:
    import pynvml

    faults = {
        pynvml.NVML_ERROR_GPU_IS_LOST: "has fallen off the bus",
        pynvml.NVML_ERROR_RESET_REQUIRED: "needs a reset",
        pynvml.NVML_ERROR_INSUFFICIENT_POWER: "has lost its external power",
        pynvml.NVML_ERROR_IRQ_ISSUE: "has a problem with its interrupts",
        pynvml.NVML_ERROR_CORRUPTED_INFOROM: "has a corrupt infoROM",
    }

    def ask(query: Callable[..., Any], *arguments: Any) -> Any:
        """Return None where the card, the driver or the container does not offer the answer."""
        try:
            return query(handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value in faults:
                report(index=index, fault=faults[error.value], is_reachable=False)
            return None

    report(index=index, is_hung=True)
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        # Recent drivers answer "Unknown Error" for a card that has fallen off the bus.
        fault = (faults | {pynvml.NVML_ERROR_UNKNOWN: "no longer answers its driver"}).get(error.value)
        report(index=index, fault=fault and f"{fault} (NVML: {error})", is_reachable=False, is_hung=False)
        return
    uuid, address = ask(pynvml.nvmlDeviceGetUUID), ask(pynvml.nvmlDeviceGetPciInfo)
    report(
        index=index,
        uuid=uuid and uuid.removeprefix("GPU-"),
        pci=address and _pci_address(address.domain, address.bus, address.device),
        model=ask(pynvml.nvmlDeviceGetName),
    )
    # The volatile count starts again at a reset, which is also when the card retires the bad memory.
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    if count := ask(pynvml.nvmlDeviceGetTotalEccErrors, uncorrected, pynvml.NVML_VOLATILE_ECC):
        report(index=index, fault=f"has had uncorrectable ECC errors since its last reset ({count:,})")
    if (rows := ask(pynvml.nvmlDeviceGetRemappedRows)) and rows[3]:
        report(index=index, fault="could not replace a bad row of its memory")
    # The first version of this query counts the driver's own reserve as used.
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
    # Where the card's memory is a NUMA node, as on a GH200, it stays in use after its process has ended.
    is_numa_node = (node := ask(pynvml.nvmlDeviceGetNumaNodeId)) is not None and node >= 0
    report(
        index=index,
        used_mib=memory.used >> 20 if memory and not is_numa_node else 0,
        processes=[process.pid for process in ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()],
        is_hung=False,
    )


def _pci_address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}.0"


def main(library: str, path: str) -> None:
    output = os.open(path, os.O_WRONLY | os.O_APPEND)

    def report(**fields: Any) -> None:
        os.write(output, json.dumps(fields).encode() + b"\n")

    def report_error(error: BaseException | None) -> None:
        report(error=f"{type(error).__name__}: {error}")

    threading.excepthook = lambda failure: report_error(failure.exc_value)
    try:
        (list_through_nvml if library == "nvml" else list_through_torch)(report)
    except Exception as error:
        report_error(error)
    report(has_ended=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Unloading a driver's library is slow, and may hang.
    os._exit(0)
