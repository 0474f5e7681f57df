"""The sample that goes through the whole chain, for its verdict and recurrence."""

import json
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

from trainprint.core.errors import EvidenceError
from trainprint.core.settings import Settings
from trainprint.selftest.faults import STEPS, Fault
from trainprint.store.records import Check

_PARAMETERS = ("head.weight", "lstm.weight_hh_l0", "lstm.weight_ih_l1")


@dataclass(frozen=True)
class Case:
    name: str
    verdicts: tuple[str, ...]
    troubles: list[dict[str, Any]] = field(default_factory=list)
    """Of the run, then of its rerun."""
    recurrence: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    racy: bool = False


def draw_cases(seed: int) -> list[Case]:
    rng = random.Random(seed)
    sites = rng.sample(["gradient", "weight", "optimizer"], 3)

    def flip(recurrence: str, shifts: list[int]) -> Case:
        """Make a case with one training for each of `shifts`, whose flipped bit is that many places further on."""
        site, step, bit, place = sites.pop(), rng.randint(1, STEPS), rng.randrange(22), rng.getrandbits(32)
        parameter = rng.choice(_PARAMETERS)
        faults = [Fault(site, "bit", "once", [step], bit + shift, place) for shift in shifts]
        troubles = [{"fault": asdict(fault), "parameter": parameter} for fault in faults]
        return Case(f"{recurrence} flip ({site})", ("corrupt",), troubles, recurrence)

    return [
        flip("transient", [0]),
        Case("other data", ("drift",), [{"other_data": 1}] * 2),
        flip("persistent", [0, 0]),
        Case("a racy operator", ("nondeterministic",), racy=True),
        flip("intermittent", [0, 1]),
        Case("another instruction set", ("drift", "match"), variables={"ATEN_CPU_CAPABILITY": "default"}),
    ]


def try_cases(
    cases: list[Case], lstm: Settings, run: Callable[[Settings], Check], folder: Path
) -> Iterator[dict[str, Any]]:
    """Yield the outcome of each case. `run` is the main job, on a store that holds nothing yet."""
    troubles = folder / "troubles.json"

    def check_of(case: Case) -> Check:
        assert lstm.workload is not None
        troubles.write_text(json.dumps(case.troubles))
        options = lstm.workload.options | {"troubles": str(troubles), "racy": case.racy}
        changed = {"target": "trainprint.selftest.troubled.Troubled", "options": options}
        with patch.dict(os.environ, case.variables):
            return run(lstm.model_copy(update={"workload": lstm.workload.model_copy(update=changed)}))

    if (first := check_of(Case("clean", ()))).verdict != "baselined":
        raise EvidenceError(f"two clean trainings gave no baseline to test with, but {first.verdict}: {first.reason}")
    for case in cases:
        check = check_of(case)
        right = check.verdict in case.verdicts and check.recurrence == case.recurrence
        if case.recurrence:
            fault, found = case.troubles[0]["fault"], check.divergence.to_json() if check.divergence else {}
            planted = [fault["steps"][0], fault["site"], fault["bit"]]
            right = right and [found.get(name) for name in ("step", "kind", "bit")] == planted
        outcome = {"verdict": check.verdict, "recurrence": check.recurrence, "right": right}
        yield {"case": case.name, "is_fault": case.recurrence is not None, **outcome}
