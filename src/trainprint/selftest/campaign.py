"""The process that runs a campaign: `python -m trainprint.selftest.campaign FOLDER`. It writes a line a trial."""

import gc
import json
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from trainprint.comparison.runs import compare_runs
from trainprint.core.errors import TrainprintError
from trainprint.core.job_dir import JobDir
from trainprint.core.plan import Plan
from trainprint.core.settings import Settings
from trainprint.recorder.determinism import configure_torch
from trainprint.selftest.faults import Fault, draw_faults
from trainprint.selftest.injector import OPERATOR_SITES, Injector
from trainprint.selftest.launch import ORDER, REFUSAL, TRIALS
from trainprint.selftest.oracle import Truth, first_change
from trainprint.selftest.rivals import rivals_steps
from trainprint.selftest.subject import Subject, Trained
from trainprint.training.child import end_with_parent


def trials(models: Mapping[str, Settings], seed: int, faults: int) -> Iterator[dict[str, Any]]:
    """Train once with each fault, and once more with the same injector idle."""
    subjects: dict[tuple[str, str], Subject] = {}
    references: dict[tuple[str, str, bool], tuple[Trained, dict[str, int]]] = {}
    for model, precision, fault in islice(draw_faults(seed), faults):
        if (model, precision) not in subjects:
            subjects[model, precision] = Subject(models[model].model_copy(update={"precision": precision}))
        subject, idle = subjects[model, precision], replace(fault, steps=[])
        # Under a dispatch mode torch takes other paths, which may round differently.
        key = (model, precision, fault.site in OPERATOR_SITES)
        if key not in references:
            counter = Injector(idle)
            references[key] = subject.train(counter), counter.operators_seen
        reference, operators = references[key]
        for each in (fault, idle):
            found = _trial(subject, reference, each, operators.get(fault.site, 1))
            yield {"model": model, "precision": precision, "fault": asdict(each), **found}


def _trial(subject: Subject, reference: Trained, fault: Fault, operators: int) -> dict[str, Any]:
    injector = Injector(fault, operators)
    trained = subject.train(injector)
    comparison = compare_runs(reference.recorded, trained.recorded)
    truth, place = first_change(reference.rows, trained.rows), comparison.divergence
    return {
        "changed_bits": injector.changed_bits,
        "truth": truth and truth._asdict(),
        "alarm": not comparison.equal,
        "found": place and {name: getattr(place, name) for name in Truth._fields},
        "origin": comparison.origin,
        "rivals": rivals_steps(reference.rows, trained.rows),
        "device": trained.recorded.run.device.to_json(),
    }


def main(folder: Path) -> int:
    job_dir = JobDir(folder)
    order = job_dir.read(ORDER)
    models = {name: Settings.model_validate(values) for name, values in order["models"].items()}
    configure_torch(Plan.load(folder))
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    gc.freeze()
    try:
        with (folder / TRIALS).open("a", buffering=1) as lines:
            for trial in trials(models, order["seed"], order["faults"]):
                lines.write(json.dumps(trial) + "\n")
    except TrainprintError as error:
        job_dir.post(REFUSAL, str(error))
        return 1
    return 0


if __name__ == "__main__":
    threading.Thread(target=end_with_parent, daemon=True).start()
    os._exit(main(Path(sys.argv[1])))
