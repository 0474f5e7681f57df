"""Runs torchrun for this host's ranks, on loopback only: `python -m trainprint.launch.torchrun FOLDER RANKS`."""

import gc
import socket
import sys
from pathlib import Path

from trainprint.launch.rank_supervisor import supervisor_command


def torchrun(arguments: list[str]) -> None:
    gc.disable()
    from torch.distributed import TCPStore, run  # type: ignore[attr-defined]

    # Left alone, torchrun listens on every interface. It shares a store that is already open on its port.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(
        host, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    gc.enable()
    options = {
        "nnodes": 1,
        "node-rank": 0,
        "rdzv-backend": "static",
        "master-addr": host,
        "master-port": store.port,
        "max-restarts": 0,
    }
    run.main([*(f"--{name}={value}" for name, value in options.items()), *arguments])


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), sys.argv[2]
    supervisor = supervisor_command(folder, "torchrun")
    torchrun([f"--nproc-per-node={ranks}", f"--log-dir={folder / 'torchrun'}", "--no-python", *supervisor])
