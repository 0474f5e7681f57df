"""The arguments that describe a job: overrides, a sweep, a script."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainprint.cli.output import print_json
from trainprint.core.errors import UsageError

if TYPE_CHECKING:
    from trainprint.core.settings import Settings

Jobs = list[tuple[list[str], "Settings"]]


def add_overrides(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=f"settings, such as {example}")
    parser.add_argument("--config-dir", type=Path, metavar="FOLDER", help="more workloads, engines or expectations")


def add_job_arguments(parser: argparse.ArgumentParser, *, sweeps: bool = True) -> None:
    add_overrides(parser, "workload=gpt2-small steps=20 precision=bf16")
    parser.add_argument("--cfg", action="store_true", help="print the settings, and run nothing")
    if sweeps:
        parser.add_argument("-m", "--multirun", action="store_true", help="sweep: one job for each of KEY=A,B")
    superbench = parser.add_argument_group("as in SuperBench's determinism example")
    superbench.add_argument("--model", help="the same as workload=MODEL")
    superbench.add_argument("--enable_determinism", action="store_true", help="the same as determinism=strict")
    superbench.add_argument("--deterministic_seed", metavar="SEED", help="the same as seed=SEED")
    parser.set_defaults(script=[], multirun=False)
    parser.epilog = "End with '-- python train.py ...' to make your own script the workload."


def read_jobs(args: argparse.Namespace, defaults: Sequence[str] = ()) -> Jobs:
    """Return the settings of each job. The user's overrides win over `defaults`."""
    from trainprint.flows.configure import configure_sweep, key_of_override

    # Hydra's own flag is `--cfg job`.
    own = [word for word in args.overrides if not (args.cfg and word == "job")]
    flags = {
        "workload": args.model,
        "determinism": args.enable_determinism and "strict",
        "seed": args.deterministic_seed,
    }
    own = [*(f"{key}={value}" for key, value in flags.items() if value), *own]
    given = set(map(key_of_override, own))
    overrides = [*(word for word in defaults if key_of_override(word) not in given), *own]
    return configure_sweep(
        overrides, script=getattr(args, "script", ()), config_dir=args.config_dir, sweep=args.multirun
    )


def read_check_settings(args: argparse.Namespace, defaults: Sequence[str] = ()) -> "Settings":
    """Read the overrides of a command that judges stored runs, and refuse those that would change a training."""
    from trainprint.flows.configure import configure, key_of_override

    settings = configure([*defaults, *args.overrides], config_dir=args.config_dir)
    for key in map(key_of_override, args.overrides):
        if key.split(".")[0] not in ("baseline", "check", "expectations", "orchestrator"):
            raise UsageError(f"'{key}' cannot change stored runs. baseline.*, check.* and expectations judge them.")
    return settings


def print_settings(args: argparse.Namespace, jobs: Jobs) -> int:
    import yaml

    documents = [settings.as_overridable() for _, settings in jobs]
    if args.json:
        print_json({"jobs": documents} if args.multirun else documents[0])
    else:
        print(yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True), end="")
    return 0
