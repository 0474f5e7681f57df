"""From a campaign's trials to its scores and its three goals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

METHODS = {
    "trainprint": "trainprint",
    "superbench": "SuperBench's loss and mean",
    "loss": "the loss at every step",
    "hash_tensor": "torch.hash_tensor",
    "final_weights": "a hash of the final weights",
}
_COUNTS = ("faults", "changed_no_bit", "masked", "visible", "right_tensor", "right_cause", "single_flips", "placed")
_MAX_FAILURES_SHOWN = 20


class Score:
    def __init__(self, trials: Iterable[Mapping[str, Any]]) -> None:
        self._counts = Counter(dict.fromkeys((*_COUNTS, "misplaced", "clean", "clean_differed"), 0))
        self._methods = {name: {"caught": 0, "at_its_step": 0, "false_alarms": 0} for name in METHODS}
        self._groups: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        self._failures: list[Mapping[str, Any]] = []
        self._device = None
        for trial in trials:
            self._device = trial["device"]
            if not self._add(trial) and len(self._failures) < _MAX_FAILURES_SHOWN:
                self._failures.append(trial)

    def to_json(self, flow: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return the scores. `flow` has the cases that went through `run`. An untested goal is not reached."""
        counts, ours = self._counts, self._methods["trainprint"]
        goals = {
            "caught_at_its_step": 0 < counts["visible"] == ours["at_its_step"]
            and all(case["right"] for case in flow if case["is_fault"]),
            "placed_to_the_bit": 0 < counts["single_flips"] == counts["placed"] and not counts["misplaced"],
            "no_false_alarm": counts["clean"] > 0
            and not ours["false_alarms"]
            and all(case["right"] for case in flow if not case["is_fault"]),
        }
        return {
            "device": self._device,
            "goals": goals,
            "counts": dict(counts),
            "methods": self._methods,
            "by": {by: dict(sorted(groups.items())) for by, groups in self._groups.items()},
            "flow": flow,
            "failures": self._failures,
            "exit_code": 0 if all(goals.values()) else 1,
        }

    def _add(self, trial: Mapping[str, Any]) -> bool:
        """Count one trial, and return whether the detector was right."""
        fault, truth, found = trial["fault"], trial["truth"], trial["found"] or {}
        is_visible = bool(trial["changed_bits"] and truth)
        steps = {"trainprint": found.get("step", -1) if trial["alarm"] else None, **trial["rivals"]}
        for name, step in steps.items():
            if step is not None:
                self._methods[name]["caught" if is_visible else "false_alarms"] += 1
            if is_visible and step == truth["step"]:
                self._methods[name]["at_its_step"] += 1
        if not fault["steps"]:
            self._counts.update(clean=1, clean_differed=int(truth is not None))
            return not trial["alarm"]
        fate = "visible" if is_visible else "masked" if trial["changed_bits"] else "changed_no_bit"
        self._counts.update(["faults", fate])
        in_time = is_visible and steps["trainprint"] == truth["step"]
        for by in ("model", "precision", "site", "pattern", "timing"):
            group = self._groups[by][trial.get(by) or fault[by]]
            group.update({"changed_no_bit": 0, "masked": 0, "visible": 0, "at_its_step": int(in_time)})
            group[fate] += 1
        if not is_visible:
            return not trial["alarm"]
        is_flip = truth["bit"] is not None
        right_tensor = all(found.get(name) == truth[name] for name in ("step", "kind", "tensor"))
        # Naming no element is allowed where several bits changed. Naming a wrong one never is.
        misplaced = right_tensor and any(found[name] not in (None, truth[name]) for name in ("index", "bit"))
        marks = {
            "right_tensor": right_tensor,
            "right_cause": trial["origin"] == ("data" if fault["site"] == "input" else "computation"),
            "single_flips": is_flip,
            "placed": is_flip and found == truth,
            "misplaced": misplaced,
        }
        self._counts.update(name for name, holds in marks.items() if holds)
        return right_tensor and marks["right_cause"] and not misplaced and marks["placed"] == is_flip
