"""The environment in which a user's command loads trainprint as it starts."""

import os
import sys
from pathlib import Path


def attaching_variables() -> dict[str, str]:
    startup = str(Path(__file__).parent / "startup")
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
        # This finds `python` and `torchrun` if the virtual environment is not activated. The user's folders come first.
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]),
    }
