"""Finds the names that two runs give to the same tensors, going by the weights that they start from."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import pyarrow as pa

_STATE = ("weight", "buffer")
_PARAMETER_KINDS = (*_STATE, "gradient", "local_gradient")


def module_renamer(parameters: Iterable[tuple[str, str]]) -> Callable[[str], str]:
    """Return a function that gives a module's new name, from the old and new names of parameters.

    A module without parameters follows the nearest module around it.
    """
    renamed: dict[tuple[str, ...], tuple[str, ...]] = {}
    for names in parameters:
        old, new = (tuple(name.split(".")[:-1]) for name in names)
        renamed.setdefault(old, new)
        while old and new and (old[-1] == new[-1] or len(old) == len(new)):
            old, new = old[:-1], new[:-1]
            renamed.setdefault(old, new)

    def rename(name: str) -> str:
        parts = tuple(name.split(".")) if name else ()
        known = next((end for end in range(len(parts), -1, -1) if parts[:end] in renamed), None)
        return name if known is None else ".".join(renamed[parts[:known]] + parts[known:])

    return rename


class Renaming:
    """Gives the rows of the first run the second run's names. It is built from the rows before their first steps."""

    def __init__(self, first: pa.Table, second: pa.Table) -> None:
        self._names = _same_tensors(_state(first), _state(second))
        self.count = sum(old != new for old, new in self._names.items())
        self._rename_module = module_renamer(self._names.items())

    def apply(self, rows: pa.Table) -> pa.Table:
        if not self.count:
            return rows
        names = map(self._rename, rows["kind"].to_pylist(), rows["tensor"].to_pylist())
        column = pa.array(list(names), rows.schema.field("tensor").type)
        return rows.set_column(rows.schema.get_field_index("tensor"), rows.schema.field("tensor"), column)

    def _rename(self, kind: str, name: str) -> str:
        if kind in _PARAMETER_KINDS:
            return self._names.get(name, name)
        if kind == "optimizer":
            parameter, _, entry = name.rpartition(".")
            return f"{self._names[parameter]}.{entry}" if parameter in self._names else name
        module, bracket, path = name.partition("[")
        if kind == "activation" and ":" not in module and name != "target":
            return self._rename_module(module) + bracket + path
        module, colon, argument = name.rpartition(":")
        return self._rename_module(module) + colon + argument if module else name


def _state(rows: pa.Table) -> list[tuple[str, tuple[object, ...]]]:
    return [
        (row["tensor"], (row["kind"], row["dtype"], *row["shape"], row["digest"]))
        for row in rows.select(["tensor", "kind", "dtype", "shape", "digest"]).to_pylist()
        if row["kind"] in _STATE
    ]


def _same_tensors(*sides: list[tuple[str, tuple[object, ...]]]) -> dict[str, str]:
    """Pair the tensors by their bits. Return nothing unless that pairs them all."""
    first, second = sides
    if [bits for _, bits in first] == [bits for _, bits in second]:
        return {old: new for (old, _), (new, _) in zip(first, second, strict=True)}
    kept = set(first) & set(second)
    free = defaultdict(list)
    for name, bits in second:
        if (name, bits) not in kept:
            free[bits].append(name)
    names = {}
    for name, bits in first:
        if (name, bits) not in kept and not free[bits]:
            return {}
        names[name] = name if (name, bits) in kept else free[bits].pop(0)
    return {} if any(free.values()) else names
