"""The environment variables in which launchers tell a process its rank."""

import os

# Where each launcher puts the rank, the local rank and the number of local ranks.
RANK_VARIABLES = {
    "torchrun": ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "mpich": ("PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}


def local_positions() -> dict[str, list[int]]:
    """For each launcher above this process, return the local rank and the number of ranks on this node."""
    positions = {}
    for launcher, (_, *names) in RANK_VARIABLES.items():
        values = [os.environ.get(name, "") for name in names]
        # Job scripts often set torchrun's variables by hand, for ranks that something else has started.
        if all(map(str.isdecimal, values)) and (launcher != "torchrun" or "TORCHELASTIC_RUN_ID" in os.environ):
            positions[launcher] = list(map(int, values))
    return positions
