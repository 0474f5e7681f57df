"""Parses users' YAML, and refuses a document that nesting or aliases would make huge."""

from pathlib import Path
from typing import Any

import yaml

from trainprint.core.errors import UsageError
from trainprint.core.files import bad_line

_MAX_DEPTH = 32
_TOO_DEEP = f"values are nested more than {_MAX_DEPTH} deep, or an alias refers to itself."


def parse_yaml(path: Path, text: str, loader: Any, max_values: int) -> yaml.Node | None:
    """Return the root node of `text`, or None if it is empty. `path` is only used in messages."""
    try:
        # The C loader recurses without a limit as it builds nodes, so the depth is checked on the events first.
        depth = 0
        for event in yaml.parse(text, loader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > _MAX_DEPTH:
                raise bad_line(path, event.start_mark.line + 1 if event.start_mark else 1, _TOO_DEEP)
        root: yaml.Node | None = yaml.compose(text, loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        hint = " A value with ': ' in it needs quotes." if "mapping values" in cause else ""
        raise bad_line(path, line, f"not valid YAML ({cause}).{hint}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path}: not valid YAML ({' '.join(str(error).split())}).") from error
    if root is not None:
        _check_expanded_size(path, root, max_values)
    return root


def _check_expanded_size(path: Path, root: yaml.Node, max_values: int) -> None:
    """Walk the document as if each alias were a copy, and stop at the first limit that it passes."""
    waiting, count = [(root, 0)], 1
    while waiting:
        node, depth = waiting.pop()
        if depth > _MAX_DEPTH:
            raise bad_line(path, node.start_mark.line + 1, _TOO_DEEP)
        if isinstance(node, yaml.ScalarNode):
            count += len(node.value) // 100  # A long string costs as much as several values.
        else:
            children = [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else node.value
            waiting += [(child, depth + 1) for child in children]
            count += len(children)
        if count > max_values:
            raise UsageError(f"{path} holds more than {max_values:,} values once its aliases are expanded.")
