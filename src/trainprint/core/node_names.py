"""Finds the names of this node and its user, and checks that a name means exactly one node to a scheduler."""

import getpass
import os
import re
import socket
from collections.abc import Mapping

from trainprint.core.errors import UsageError
from trainprint.core.text import quote

_LIST_SYNTAX = re.compile(r"[\s,;*\[\]{}]")


def local_node_name() -> str:
    """Return the scheduler's name for this node, or else the host name."""
    variables: Mapping[str, str] = os.environ
    if "PMI_RANK" in variables and "SLURMD_NODENAME" in variables:
        from trainprint.core.allocation import hydra_proxy

        # MPICH hands the first host's variables to the ranks on every host. Its proxy has this host's own.
        variables = proxy.environ() if (proxy := hydra_proxy()) else variables
    # Outside Kubernetes, NODE_NAME may mean anything. Jenkins sets it too.
    pods_node = variables.get("NODE_NAME") if "KUBERNETES_SERVICE_HOST" in variables else None
    return variables.get("SLURMD_NODENAME") or pods_node or socket.gethostname()


def user_name() -> str:
    """Return the name of the account that runs this process. A container may have none."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"


def is_node_name(name: str) -> bool:
    """Tell whether `name` is safe on a drain list. Slurm reads gpu[01-64], a,b and ALL as several nodes."""
    return name.isprintable() and name.upper() not in ("", "ALL") and not _LIST_SYNTAX.search(name)


def require_node_name(name: str) -> str:
    """Return a name that the user has just given, or raise. Stored runs may have older names, so do not check those."""
    if not isinstance(name, str) or not is_node_name(name):
        raise UsageError(
            f"{quote(str(name))} is not the name of one node, and a scheduler could drain others by it. "
            "A name has no white space, brackets, braces, commas, semicolons or '*', and is not ALL."
        )
    return name
