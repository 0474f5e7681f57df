"""What `device=all` finds on this node, and how long each library takes to say so."""

import os
import time

from trainprint.core.errors import TrainprintError
from trainprint.fleet import pci_bus
from trainprint.launch.gpu_queries import VISIBILITY_VARIABLES, list_gpus


def main() -> None:
    names = (*VISIBILITY_VARIABLES, "NVIDIA_VISIBLE_DEVICES")
    print({name: os.environ[name] for name in names if name in os.environ})
    addresses = set()
    for library in ("nvml", "torch"):
        started = time.perf_counter()
        try:
            gpus = list_gpus(library)
        except TrainprintError as error:
            print(f"{library}: {type(error).__name__}: {error}")
            continue
        print(f"{library} lists {len(gpus)} in {time.perf_counter() - started:.2f} s", *gpus, sep="\n  ")
        addresses |= {gpu.pci for gpu in gpus if gpu.pci}
    print("like cards on the bus:", pci_bus.addresses_of_like_cards(addresses))
    print("off the bus:", [address for address in addresses if pci_bus.has_left_the_bus(address)])


if __name__ == "__main__":
    main()
