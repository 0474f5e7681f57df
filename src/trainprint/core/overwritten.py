"""The files that an altered training overwrote. It copies them into the job's folder, and its parent puts them back."""

import os
import shutil
from pathlib import Path

BACKUP_FOLDER = "overwritten"


def note_path(backup: Path, path: str, *, is_new: bool) -> bool:
    """Note where a backup belongs. Return False if that is known, since only the first version is the user's."""
    if backup.with_suffix(".new").is_symlink() or backup.with_suffix(".old").is_symlink():
        return False
    try:
        backup.with_suffix(".new" if is_new else ".old").symlink_to(path)
    except FileExistsError:
        return False
    return True


def put_back(job_folder: Path) -> None:
    for link in (job_folder / BACKUP_FOLDER).glob("*.new"):
        link.readlink().unlink(missing_ok=True)
    for link in (job_folder / BACKUP_FOLDER).glob("*.old"):
        if link.with_suffix("").exists():
            os.makedirs(link.readlink().parent, exist_ok=True)
            shutil.copy2(link.with_suffix(""), link.readlink())
