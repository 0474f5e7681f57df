"""Checks that a node's name means exactly one node to a scheduler."""

import re

from trainprint.core.errors import UsageError
from trainprint.core.text import quote

_LIST_SYNTAX = re.compile(r"[\s,;*\[\]{}]")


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
