"""Reads a rule file as YAML nodes, so that errors can name a line and numbers keep their spelling."""

import difflib
from dataclasses import dataclass
from pathlib import Path

import yaml

from trainprint.core.errors import UsageError
from trainprint.core.files import bad_line, read_text
from trainprint.core.yaml_files import parse_yaml

_MAX_CHARACTERS = 1 << 22
_MAX_VALUES = 500_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Entry:
    """A value in the file. `line` is the line of its key, and `label` is what error messages call it."""

    path: Path
    line: int
    label: str
    node: yaml.Node

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}: {self.label}"

    @property
    def is_null(self) -> bool:
        return bool(self.node.tag.endswith(":null"))

    def mapping(self, child_label: str = "{parent}: '{key}'") -> dict[str, "Entry"]:
        return {
            key: Entry(self.path, line, child_label.format(parent=self.label, key=key), value)
            for key, (line, value) in self._pairs(self.node).items()
        }

    def required(self, key: str, children: dict[str, "Entry"]) -> "Entry":
        if key not in children or children[key].is_null:
            near = difflib.get_close_matches(key, children.keys() - {key}, n=1, cutoff=0.75)
            hint = f" Is it misspelt as '{near[0]}'?" if near else ""
            raise UsageError(f"{self.place} has no '{key}'.{hint}")
        return children[key]

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise UsageError(f"{self.place} must be a single string. Put it in quotes if it holds ': '.")
        return str(self.node.value)

    def boolean(self) -> bool | None:
        """Return the value as a boolean, or None if it is some other word."""
        return False if self.is_null else yaml.SafeLoader.bool_values.get(self.text().lower())

    def items(self) -> list["Entry"]:
        """Return a list's items. A single value counts as a list of one."""
        if not isinstance(self.node, yaml.SequenceNode):
            return [self]
        if not self.node.value:
            raise UsageError(f"{self.place} is an empty list.")
        return [Entry(self.path, item.start_mark.line + 1, self.label, item) for item in self.node.value]

    def _pairs(self, node: yaml.Node) -> dict[str, tuple[int, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise UsageError(f"{self.place} must be a mapping of names to values.")
        merged: dict[str, tuple[int, yaml.Node]] = {}
        own: dict[str, tuple[int, yaml.Node]] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            name = Entry(self.path, line, "a key", key).text()
            if key.tag.endswith(":merge"):
                for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    merged |= self._pairs(source)
            elif name in own:
                raise bad_line(self.path, line, f"'{name}' is given twice; one would be ignored.")
            else:
                own[name] = (line, value)
        return merged | own


def read_yaml(path: Path) -> Entry:
    # Rules that were pasted from a web page are often indented with no-break spaces.
    text = read_text(path, _MAX_CHARACTERS).replace("\N{NO-BREAK SPACE}", " ")
    root = parse_yaml(path, text, _LOADER, _MAX_VALUES)
    if root is None:
        raise UsageError(f"{path} holds no rules.")
    return Entry(path, 1, "the file", root)
