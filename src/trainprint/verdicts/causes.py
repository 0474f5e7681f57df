"""The likely causes of a difference in a user's own training, other than the hardware."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainprint.core.context import Context
from trainprint.store.records import Run

USE_RUN_DIR = "Give each run a fresh folder for what it saves: {run_dir} in the command stands for one."
_MAX_NAMED = 8


@dataclass(frozen=True)
class Causes:
    changed_files: Sequence[str] = ()
    rewritten_files: Sequence[str] = ()
    """The run reads and changes them, and they end up different. So does a log, so they are no known change."""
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
            lists["Files that the code reads and then changes"] = self.rewritten_files
            lists["Imported by only one of the runs"] = self.imports
        return [f"{title}: {name_some(names)}." for title, names in lists.items() if names]


def likely_causes(reference: Run | None, run: Run, *, data_is_known: bool = False) -> Causes:
    """`data_is_known` says that the run's data has given the reference's bits before, as a script's warm cache has."""
    now = run.context or Context()
    set_now = [name for name, is_set in now.variables.items() if is_set]
    if reference is None:
        return Causes(other_variables=set_now, relaxed_flags=now.relaxed_flags)
    imports = sorted(name.partition(":")[2] for name in reference.platform.keys() ^ run.platform.keys() if ":" in name)
    if reference.context is None or run.context is None:
        return Causes(other_variables=set_now, imports=imports, relaxed_flags=now.relaxed_flags)
    then = reference.context
    variables = [name for name, is_set in now.variables.items() if then.variables.get(name, is_set) != is_set]
    changed_files = _edited_files(then, now, now_finished=run.complete)
    if not data_is_known:
        changed_files |= _files_of_one_run(then, now, then_finished=reference.complete, now_finished=run.complete)
    rewritten = [path for path, content in now.rewritten_files.items() if then.rewritten_files.get(path) != content]
    return Causes(
        changed_files=sorted(changed_files),
        rewritten_files=[path for path in rewritten if path not in changed_files],
        changed_variables=variables,
        other_variables=[name for name in set_now if name not in variables],
        imports=imports,
        relaxed_flags=now.relaxed_flags,
    )


def explain_leftovers(first: Run, reruns: Sequence[Run]) -> str | None:
    """Say which files the reruns read that the first run had left for them. Return None if there are none."""
    before = first.context or Context()
    left = set()
    for context in (rerun.context for rerun in reruns if rerun.context):
        # A config that each run saves back as it was is the same for both.
        unchanged = _hashes_read(before).items() & _hashes_read(context).items()
        left |= set(context.left_by_first_run) - {path for path, _ in unchanged}
    if not left:
        return None
    return f"The rerun read {name_some(sorted(left))}, which the first run wrote. {USE_RUN_DIR}"


def _edited_files(then: Context, now: Context, *, now_finished: bool) -> set[str]:
    """A run that broke off may not have got as far as saving a file that the other one rewrote."""
    before = (then.rewritten_files if now_finished else {}) | _hashes_read(then)
    return {path for path, content in _hashes_read(now).items() if before.get(path, content) != content}


def _files_of_one_run(then: Context, now: Context, *, then_finished: bool, now_finished: bool) -> set[str]:
    """Return the files that the user's code read in only one of the runs.

    A file that only moved is left out. A run that broke off may not have got as far as reading one.
    """
    found = set()
    for one, other, other_finished in ((now, then, then_finished), (then, now, now_finished)):
        known = {*_hashes_read(other).values(), *other.rewritten_files.values()}
        if other_finished:
            found |= {path for path, content in one.files.items() if content not in known}
    return found - then.rewritten_files.keys()


def _hashes_read(context: Context) -> dict[str, str]:
    return context.indirect_files | context.files


def name_some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
