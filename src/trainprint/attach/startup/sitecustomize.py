"""Attaches trainprint, then runs the sitecustomize that this one shadows."""

import importlib.machinery
import importlib.util
import os
import sys


def _attach() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if shadowed and shadowed.loader:
        shadowed.loader.exec_module(importlib.util.module_from_spec(shadowed))

    # By its path: the script's environment may have another release of trainprint, or none.
    package = importlib.util.spec_from_file_location(
        "trainprint", os.path.join(os.path.dirname(os.path.dirname(here)), "__init__.py")
    )
    assert package and package.loader
    sys.modules["trainprint"] = importlib.util.module_from_spec(package)
    package.loader.exec_module(sys.modules["trainprint"])
    if os.environ.get("TRAINPRINT_JOB"):
        importlib.import_module("trainprint.attach.interpreter").attach()
    if os.environ.get("TRAINPRINT_GUARD"):
        importlib.import_module("trainprint.attach.guarded_script").attach()


if __name__ == "sitecustomize" and (os.environ.get("TRAINPRINT_JOB") or os.environ.get("TRAINPRINT_GUARD")):
    _attach()
