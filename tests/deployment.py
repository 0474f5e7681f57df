"""A copy of deploy/, filled in as an administrator would fill it in."""

import shlex
import shutil
import sys
from pathlib import Path

from tests.support import ROOT

TRAINPRINT = Path(sys.executable).with_name("trainprint")


def install(folder, **settings):
    shutil.copytree(ROOT / "deploy", folder, dirs_exist_ok=True)
    with open(folder / "environment", "a") as file:
        for name, value in ({"TRAINPRINT": TRAINPRINT} | settings).items():
            file.write(f"{name}={shlex.quote(str(value))}\n")
    return folder
