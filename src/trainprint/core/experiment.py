"""What `audit` changes inside a script to find out what its bits depend on, and what the script reports back."""

from typing import Literal, TypedDict

SITES_FILE = "sites"
"""In the job's folder. Each entry is a site: its kind, a space, and the user's line."""
LOADER = "loader"
"""An entry of that file, which says that the script iterated over a DataLoader."""

SiteKind = Literal["python", "numpy", "torch", "torch_default", "listing", "array"]
"""A generator that takes its seed from the system, a torch.Generator with torch's default seed, a directory listing,
or a NumPy array that is made without values."""


class Experiment(TypedDict, total=False):
    varied_sites: list[str]
    """With this key, every site gives the same in each run. Those that are listed give something else."""
    num_workers: int
    """For every DataLoader."""
