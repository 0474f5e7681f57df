# PYTHON_ARGCOMPLETE_OK
"""The entry point: parses the command line, runs one handler, and turns errors into exit codes."""

import argparse
import errno
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from trainprint import __version__
from trainprint.cli import health
from trainprint.cli.output import print_json
from trainprint.core.errors import TrainprintError, UsageError
from trainprint.core.offline import switch_off_telemetry

# Each has `register(commands)`, and imports what is slow only inside its handlers, which keeps --help quick.
_COMMAND_MODULES: list[str] = [
    "run",
    "check",
    "diff",
    "diagnose",
    "guard",
    "selftest",
    "runs",
    "baseline",
    "health",
    "fleet",
    "server",
    "schedule",
    "report",
    "transfer",
    "upkeep",
    "result",
]
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee '{self.prog} --help'.")


class _Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that it unwinds and cleans up as Ctrl-C does."""


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="trainprint",
        description="Does this machine, with this software, still train to the same bits?",
        epilog="Exit codes: 0 pass, 1 fail, 2 bad usage or input, 3 no verdict could be reached.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"trainprint {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in _COMMAND_MODULES:
        import_module(f"trainprint.cli.{module}").register(commands)
    parser.set_defaults(commands=list(commands.choices))
    return parser


def main(argv: Sequence[str]) -> int:
    switch_off_telemetry()
    words = list(argv)
    split = words.index("--") if "--" in words else len(words)
    own, script = words[:split], words[split + 1 :]
    parser = build_parser()

    def fail(message: str, code: int) -> int:
        # A scheduler reads the exit code of `health`, and would drain the node for a usual one.
        if health.is_meant(own, parser.get_default("commands")):
            return health.fail(words, message)
        print(f"trainprint: {message}", file=sys.stderr)
        if "--json" in own:
            print_json({"error": message, "exit_code": code})
        return code

    try:
        args = _parse(parser, own, script if split < len(words) else None)
        code: int = args.handler(args)
    except TrainprintError as error:
        return fail(str(error), error.exit_code)
    except KeyboardInterrupt as interrupt:
        number = signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT
        return fail("interrupted", 128 + number)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            place = error.filename or "a scratch file, in TMPDIR"
            return fail(f"cannot write {place}: {error.strerror}", 3)
        traceback.print_exc()
        return fail(f"internal error: {error!r}", 3)
    return code


def entry_point() -> NoReturn:
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(build_parser())
    signal.signal(signal.SIGTERM, _raise_terminated)
    sys.exit(main(sys.argv[1:]))


def _parse(parser: argparse.ArgumentParser, words: list[str], script: list[str] | None) -> argparse.Namespace:
    """Parse the command line. Overrides may stand before, between and after flags, unlike in plain argparse."""
    args, rest = parser.parse_known_args(words)
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.overrides += rest
    if script is not None:
        if not hasattr(args, "script"):
            parser.error("this command takes no '-- COMMAND'")
        if not script:
            parser.error("no command follows '--'")
        args.script = script
    return args


def _raise_terminated(*_: object) -> NoReturn:
    raise _Terminated
