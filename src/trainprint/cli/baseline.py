"""`trainprint baseline`: list, promote, history and rollback."""

import argparse
from functools import partial
from typing import TYPE_CHECKING, Any

from trainprint.cli.output import Commands, add_command, add_group, emit
from trainprint.cli.tables import print_line, print_table, warn, whole_number
from trainprint.core.errors import StoreError, UsageError

if TYPE_CHECKING:
    from rich.console import Console

    from trainprint.store.records import Baseline

_KEY_SHOWN = 8
_MAX_REASON_LENGTH = 4000
_WORKLOAD_HELP = "a name or a key from 'baseline list', or any RUN of the workload"


def register(commands: Commands) -> None:
    group = add_group(commands, "baseline", "List and change the baselines that runs are compared with.")
    add_command(group, "list", _list, "List the baseline of each workload and platform.")

    promote = add_command(group, "promote", _promote, "Make a run the baseline of its workload and platform.")
    promote.add_argument("run", metavar="RUN", help="an id, a prefix of one, latest or NAME@latest")

    history = add_command(group, "history", _history, "List every move of the baselines, newest last.")
    history.add_argument("workload", metavar="WORKLOAD", nargs="?", help=f"{_WORKLOAD_HELP} (default: all)")

    rollback = add_command(group, "rollback", _roll_back, "Undo the last move of a workload's baselines.")
    rollback.add_argument("workload", metavar="WORKLOAD", nargs="?", help=f"{_WORKLOAD_HELP} (default: the only one)")
    rollback.add_argument(
        "--to", type=whole_number, metavar="MOVE", help="restore the state after this move; 0 leaves no baseline"
    )
    for parser in (promote, rollback):
        parser.add_argument("--reason", type=_reason, default="", help="why, for the history")


def _reason(text: str) -> str:
    if len(text) > _MAX_REASON_LENGTH:
        raise argparse.ArgumentTypeError(f"a reason has at most {_MAX_REASON_LENGTH} characters")
    return text


def _list(args: argparse.Namespace) -> int:
    from trainprint.store.baselines import Baselines, workload_keys
    from trainprint.store.listing import readable
    from trainprint.store.store import Store

    store = Store(args.store)
    problems: list[StoreError] = []
    states = readable(partial(Baselines.at, store), workload_keys(store), problems)
    baselines = sorted((each for state in states for each in state.current), key=lambda each: (each.name, each.moved))
    warn(problems)
    emit(args, [_as_json(each) for each in baselines], partial(_draw_baselines, baselines))
    return 0


def _promote(args: argparse.Namespace) -> int:
    from trainprint.store.baselines import promote
    from trainprint.store.references import find_run
    from trainprint.store.store import Store

    store = Store(args.store)
    baseline = promote(store, find_run(store, args.run), args.reason)
    words = f"Run {baseline.run} is now the baseline of '{baseline.name}' on its platform (move {baseline.number})."
    emit(args, _as_json(baseline), lambda console: print_line(console, words))
    return 0


def _history(args: argparse.Namespace) -> int:
    from trainprint.store.history import find_workloads, moves
    from trainprint.store.store import Store

    store = Store(args.store)
    problems: list[StoreError] = []
    found = [move for key in find_workloads(store, args.workload) for move in moves(store, key, problems)]
    warn(problems)
    emit(args, [_as_json(move) for move in found], partial(_draw_moves, found))
    return 0


def _roll_back(args: argparse.Namespace) -> int:
    from trainprint.store.history import find_workloads, read_move, roll_back
    from trainprint.store.store import Store

    store = Store(args.store)
    keys = find_workloads(store, args.workload)
    if not keys:
        raise UsageError(f"the store '{store.location}' has no baselines")
    if len(keys) > 1:
        some = ", ".join(key[:_KEY_SHOWN] for key in keys[:8])
        raise UsageError(f"{len(keys)} workloads fit: name one by its key ({some}). See 'trainprint baseline list'.")
    state = roll_back(store, keys[0], args.reason, to=args.to)
    move = read_move(store, state.key, state.number)

    def draw(console: "Console") -> None:
        then = f"after move {move.restores}" if move.restores else "before its first move"
        print_line(console, f"'{move.name}' is back to where it stood {then}. This is move {move.number}.")
        _draw_baselines(state.current, console)

    baselines = [_as_json(each) for each in state.current]
    emit(args, {"key": state.key, "number": state.number, "restores": move.restores, "baselines": baselines}, draw)
    return 0


def _as_json(baseline: "Baseline") -> dict[str, Any]:
    fields = {"key": baseline.key, **baseline.to_json()}
    if baseline.restores == 0:
        fields |= dict.fromkeys(("run", "fingerprint", "node"))
    return fields


def _draw_baselines(baselines: list["Baseline"], console: "Console") -> None:
    if not baselines:
        print_line(console, "No baselines.")
        return
    rows = [
        [
            each.key[:_KEY_SHOWN],
            each.name,
            _platform(each, baselines),
            each.run,
            each.node,
            "provisional" if each.provisional else "confirmed",
        ]
        for each in baselines
    ]
    print_table(console, ["workload", "name", "platform", "run", "node", "standing"], rows)


def _platform(baseline: "Baseline", baselines: list["Baseline"]) -> str:
    """Name the device, torch, and any other field that tells this platform from the workload's others."""

    siblings = (each for each in baselines if each.workload == baseline.workload)
    differing = [name for each in siblings for name in baseline.platform.changes_to(each.platform)]
    names = [name for name in dict.fromkeys(["device_model", "torch", *differing]) if baseline.platform.get(name)]
    return " ".join(f"{name}={baseline.platform[name]}" for name in names)


def _draw_moves(moves: list["Baseline"], console: "Console") -> None:
    if not moves:
        print_line(console, "No baseline has moved yet.")
        return
    rows = [
        [
            move.key[:_KEY_SHOWN],
            move.name,
            move.number,
            move.moved,
            move.action if move.restores is None else f"rollback to {move.restores}",
            None if move.restores == 0 else move.run,
            move.reason,
        ]
        for move in moves
    ]
    print_table(console, ["workload", "name", "move", "when (UTC)", "action", "run", "reason"], rows)
