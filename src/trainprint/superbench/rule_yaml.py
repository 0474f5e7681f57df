"""Reads a rule file's YAML within bounds, as nodes that know their lines. It constructs no object."""

import difflib
from dataclasses import dataclass
from pathlib import Path

import yaml

from trainprint.core.errors import UsageError
from trainprint.superbench.json_objects import text_chunks

_MAX_CHARACTERS = 1 << 22
_MAX_DEPTH = 32
_MAX_VALUES = 500_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Entry:
    """A value in the file, with the line of its key, and the words by which a message names it."""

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
        """None if it is some other word."""
        return False if self.is_null else _BOOLEANS.get(self.text().lower())

    def items(self) -> list["Entry"]:
        """A list's items; a single value is a list of one."""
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
                raise UsageError(f"{self.path}, line {line}: '{name}' is given twice; one would be ignored.")
            else:
                own[name] = (line, value)
        return merged | own


def read_yaml(path: Path) -> Entry:
    text = "".join(text_chunks(path, _MAX_CHARACTERS, _MAX_CHARACTERS))
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # Rules are often pasted from a web page.
    try:
        _check_bounds(text, path)
        root = yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = (
            " A criteria with ': ' in it needs quotes."
            if "lambda" in "".join(text.split("\n")[line - 1 : line])
            else ""
        )
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise UsageError(f"{path}, line {line}: not valid YAML ({cause}).{hint}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path}: not valid YAML ({' '.join(str(error).split())}).") from error
    if root is None:
        raise UsageError(f"{path} holds no rules.")
    return Entry(path, 1, "the file", root)


def _check_bounds(text: str, path: Path) -> None:
    """Measures the document as it would be with its aliases spelt out, without spelling them out."""
    anchored: dict[str | None, tuple[int, int]] = {}
    open_nodes: list[tuple[str | None, int]] = []
    heights, total = [0], 0
    for event in yaml.parse(text, _LOADER):
        place = f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            heights.append(0)
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), height = open_nodes.pop(), heights.pop() + 1
            anchored[anchor] = (total - before, height)
            heights[-1] = max(heights[-1], height)
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 100
            anchored[event.anchor] = (size, 0)
            total += size
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise UsageError(f"{place}: the alias *{event.anchor} is undefined, or refers to itself.")
            size, height = anchored[event.anchor]
            heights[-1], total = max(heights[-1], height), total + size
        if len(open_nodes) + heights[-1] > _MAX_DEPTH:
            raise UsageError(f"{place}: nested more than {_MAX_DEPTH} deep.")
        if total > _MAX_VALUES:
            raise UsageError(f"{place}: more than {_MAX_VALUES:,} values, with aliases spelt out.")
