"""The likely causes of a difference in a user's own training, other than the hardware."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainprint.core.context import Context
from trainprint.store.records import Run

_MAX_NAMED = 8


@dataclass(frozen=True)
class Causes:
    changed_files: Sequence[str] = ()
    changed_variables: Sequence[str] = ()
    """They are set for one run and not for the other."""
    other_variables: Sequence[str] = ()
    """They are set for this run, and whether their values have changed is not known."""
    imports: Sequence[str] = ()
    """The packages and modules that only one of the runs imported."""
    relaxed_flags: Sequence[str] = ()

    @property
    def has_known_change(self) -> bool:
        return bool(self.changed_files or self.changed_variables)

    def sentences(self, *, only_known: bool) -> list[str]:
        lists = {
            "Files that changed": self.changed_files,
            "Variables that the code reads, and that are set for only one of the runs": self.changed_variables,
            "Deterministic settings that did not hold": self.relaxed_flags,
        }
        if not only_known:
            lists["Variables that the code reads, whose values may have changed"] = self.other_variables
            lists["Imported by only one of the runs"] = self.imports
        return [f"{title}: {name_some(names)}." for title, names in lists.items() if names]


def likely_causes(reference: Run | None, run: Run) -> Causes:
    now = run.context or Context()
    set_now = [name for name, is_set in now.variables.items() if is_set]
    if reference is None:
        return Causes(other_variables=set_now, relaxed_flags=now.relaxed_flags)
    imports = sorted(name.partition(":")[2] for name in reference.platform.keys() ^ run.platform.keys() if ":" in name)
    if reference.context is None or run.context is None:
        return Causes(other_variables=set_now, imports=imports, relaxed_flags=now.relaxed_flags)
    then = reference.context
    variables = [name for name, is_set in now.variables.items() if then.variables.get(name, is_set) != is_set]
    return Causes(
        changed_files=_changed_files(then.files, now.files, both_finished=reference.complete and run.complete),
        changed_variables=variables,
        other_variables=[name for name in set_now if name not in variables],
        imports=imports,
        relaxed_flags=now.relaxed_flags,
    )


def _changed_files(then: dict[str, str], now: dict[str, str], *, both_finished: bool) -> list[str]:
    """A file that only moved has not changed. A run that broke off may not have got as far as reading one."""
    hashes_then, hashes_now = set(then.values()), set(now.values())
    new = [path for path, content in now.items() if content != then.get(path, content) or content not in hashes_then]
    gone = [path for path, content in then.items() if path not in now and content not in hashes_now]
    return sorted([*new, *gone] if both_finished else new)


def name_some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
