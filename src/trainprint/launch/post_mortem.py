"""Asks whether the hardware is why a training did not finish."""

from contextlib import suppress

from trainprint.core.errors import DeviceFaultError, DeviceUnusableError
from trainprint.core.places import Device, DeviceFault
from trainprint.launch.gpu_queries import are_gpus_hidden, list_gpus


def find_device_fault(devices: list[Device], *, is_stuck: bool) -> DeviceFault | None:
    """Return what is wrong with this node's GPUs, if anything shows it.

    `devices` are those that the training had reached here. `is_stuck` says that one of its processes outlived SIGKILL.
    """
    used = [device for device in devices if device.is_accelerator]
    if are_gpus_hidden() or (devices and not used):
        return None
    try:
        with suppress(DeviceUnusableError):
            for card in list_gpus("nvml"):
                own = next((device for device in used if card.uuid and device.uuid == card.uuid), None)
                # One lost card stops CUDA on all of them. An ECC error explains only a failure on its own card.
                if card.fault and (own or not card.is_reachable):
                    return DeviceFault(card.describe(card.fault), device=own or card.device)
    except DeviceFaultError as error:
        return DeviceFault(str(error))
    if is_stuck and used:
        return DeviceFault("its driver hangs, and holds a process of the training that SIGKILL did not end")
    return None
