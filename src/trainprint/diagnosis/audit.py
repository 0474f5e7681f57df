"""`audit`: does a training repeat, and if not, which smallest set of remedies makes it?"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from trainprint.comparison.runs import Comparison, compare_stored
from trainprint.core.experiment import LOADER, Experiment
from trainprint.core.findings import Finding
from trainprint.core.places import Divergence
from trainprint.core.progress import announce
from trainprint.core.settings import Settings
from trainprint.diagnosis.hidden_inputs import Cause, HiddenInputs, HiddenInputSearch
from trainprint.launch.execution import Execution
from trainprint.launch.replays import train_and_store
from trainprint.store.records import Run
from trainprint.store.store import Store
from trainprint.verdicts.causes import explain_leftovers

# Cheapest first. Seeds cost nothing, deterministic algorithms some speed, and one thread most.
REMEDIES = {
    "seed": [
        "random.seed({seed}); numpy.random.seed({seed}); torch.manual_seed({seed})",
        "# and give each numpy.random.default_rng() a seed",
    ],
    "hash_seed": ["# in the shell, before Python starts: export PYTHONHASHSEED=0", "# or sort what comes out of a set"],
    "deterministic_algorithms": [
        "torch.use_deterministic_algorithms(True)",
        '# on a GPU, before its first use: os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"',
    ],
    "single_thread": ["torch.set_num_threads(1)"],
}
_CONFIRMING_RUNS = 2


@dataclass(frozen=True)
class Variant:
    setting: str
    value: str
    settings: Settings
    variables: Mapping[str, str] = field(default_factory=dict)
    num_workers: int | None = None


@dataclass(frozen=True)
class Variation:
    """One value of a varied setting, beside its first value. `moves_bits` is None where that cannot be told."""

    setting: str
    value: str
    against: str
    moves_bits: bool | None
    reason: str
    divergence: Divergence | None = None


@dataclass(frozen=True)
class Audit:
    reproducible: bool | None
    """None when a run did not finish."""
    reason: str
    runs: list[str]
    """Those in the store: the runs with no remedy."""
    divergence: Divergence | None = None
    remedies: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    variations: list[Variation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)


@dataclass(frozen=True)
class _Trial:
    runs: list[Run]
    disagreement: Comparison | None = None
    has_loader: bool = False
    """A number of data workers was imposed, and a DataLoader used it."""

    @property
    def failure(self) -> str | None:
        return None if self.runs[-1].complete else self.runs[-1].error

    @property
    def nonfinite(self) -> Run | None:
        return next((run for run in self.runs if run.nonfinite), None)

    @property
    def agrees(self) -> bool:
        """Runs that agree in NaN would agree whatever else they did."""
        return self.runs[-1].complete and self.disagreement is None and self.nonfinite is None


def smallest_cure(cures: Callable[[tuple[str, ...]], bool | None]) -> tuple[str, ...]:
    """Try each remedy alone, then all at once to see whether any set can help, and then the sets in between.

    `cures` gives None where the training fails under the remedies.
    """
    usable = []
    for name in REMEDIES:
        if cured := cures((name,)):
            return (name,)
        if cured is not None:
            usable.append(name)
    if len(usable) < 2 or not cures(tuple(usable)):
        return ()
    between = (each for size in range(2, len(usable)) for each in itertools.combinations(usable, size))
    by_cost = sorted(between, key=lambda each: (len(each), [usable.index(name) for name in reversed(each)]))
    return next(filter(cures, by_cost), tuple(usable))


class Auditor:
    def __init__(self, settings: Settings, store: Store, scratch: Store, runs: int) -> None:
        self._settings, self._store, self._scratch, self._runs = settings, store, scratch, runs
        self._notes: list[str] = []
        self._cure: tuple[str, ...] = ()
        self._experiment: Experiment = {}
        """It seeds the script's own generators in every further trial, once they are known to lack a seed."""

    def audit(self, varied: Sequence[Sequence[Variant]]) -> Audit:
        plain = self._trial(self._settings, (), self._runs, self._store)
        ids = [run.run for run in plain.runs]
        self._notes += plain.runs[0].notes
        leftovers = explain_leftovers(plain.runs[0], plain.runs[1:])
        if plain.failure:
            reason = " ".join(filter(None, [f"Run {len(ids)} did not finish: {plain.failure}.", leftovers]))
            return Audit(None, reason, ids, notes=self._notes, findings=plain.runs[0].reported_findings)
        if plain.nonfinite:
            self._notes.append(plain.nonfinite.where_nonfinite)
        hidden = HiddenInputs()
        if self._settings.script and not (leftovers and plain.disagreement):
            hidden = HiddenInputSearch(self._settings, self._store, self._scratch).search(is_finite=not plain.nonfinite)
        result = self._conclude(plain, hidden, leftovers)
        if varied and not (result.reproducible or result.remedies):
            self._notes.append("Nothing was varied: that needs a training that repeats.")
            varied = []
        variations = [each for variants in varied for each in self._vary(variants, self._cure)]
        notes = list(dict.fromkeys([*self._notes, *hidden.notes]))
        findings = {each.code: each for each in (*hidden.findings, *plain.runs[0].reported_findings)}
        return replace(result, variations=variations, notes=notes, findings=[*findings.values()], causes=hidden.causes)

    def _conclude(self, plain: _Trial, hidden: HiddenInputs, leftovers: str | None) -> Audit:
        ids, difference = [run.run for run in plain.runs], plain.disagreement
        agree = f"{len(ids)} runs in fresh processes agree in every digest"
        if difference is None:
            if hidden.has("uninitialised_memory"):
                return Audit(False, f"{agree}, but by chance: the training reads memory that was never written.", ids)
            if plain.nonfinite:
                reason = f"{len(ids)} runs agree, but in NaN or infinity, which hides any difference that follows."
                return Audit(None, f"{reason} To find its cause: trainprint explain {ids[0]}", ids)
            if hidden.has("unseeded_generator") and self._settings.determinism != "strict":
                return Audit(False, f"{agree}, but by chance: the training draws from an unseeded generator.", ids)
            elsewhere = " On another file system they may not." if hidden.has("unsorted_listing") else ""
            return Audit(True, f"{agree}.{elsewhere}", ids)
        result = Audit(False, f"The runs disagree. {difference.reason}", ids, difference.divergence)
        if leftovers:
            return replace(result, reason=f"{result.reason} {leftovers} If it is only a cache, audit again.")
        if hidden.has("uninitialised_memory"):
            outcome = "The training reads memory that was never written. Mend that, and audit again."
            return replace(result, reason=f"{result.reason} {outcome}")
        if hidden.has("unseeded_generator"):
            self._experiment = {"varied_sites": []}
            if self._trial(self._settings, (), self._runs + _CONFIRMING_RUNS, self._scratch).agrees:
                outcome = f"With a seed for each generator that lacks one, {self._confirmed}."
                return replace(result, reason=f"{result.reason} {outcome}", remedies=["seed"])
            self._notes.append("The generators that lack a seed were given one while the remedies were tried.")
        self._cure, outcome = self._find_remedies()
        lines = [line.format(seed=self._settings.seed) for name in self._cure for line in REMEDIES[name]]
        return replace(result, reason=f"{result.reason} {outcome}", remedies=list(self._cure), lines=lines)

    @property
    def _confirmed(self) -> str:
        return f"{self._runs} runs agree, and {_CONFIRMING_RUNS} more confirm it"

    def _find_remedies(self) -> tuple[tuple[str, ...], str]:
        disagreements: list[Comparison] = []

        def cures(remedies: tuple[str, ...]) -> bool | None:
            trial = self._trial(self._settings, remedies, self._runs + _CONFIRMING_RUNS, self._scratch)
            if trial.failure:
                self._notes.append(f"With {' and '.join(remedies)} the training fails: {trial.failure}")
                return None
            if trial.nonfinite and trial.disagreement is None:
                where = trial.nonfinite.where_nonfinite
                self._notes.append(f"With {' and '.join(remedies)} the runs agree in NaN, which is no cure. {where}")
                return None
            disagreements.extend(filter(None, [trial.disagreement]))
            return trial.agrees

        if found := smallest_cure(cures):
            return found, f"With {' and '.join(found)}, {self._confirmed}."
        remains = f" With all that can be used: {disagreements[-1].reason}" if disagreements else ""
        return (), f"No remedy helps, alone or together.{remains}"

    def _vary(self, variants: Sequence[Variant], remedies: Sequence[str]) -> list[Variation]:
        trials = [self._trial(each.settings, remedies, 2, self._scratch, each) for each in variants]
        variations = []
        for variant, trial in zip(variants[1:], trials[1:], strict=True):
            unusable = [
                (each.value, tried) for each, tried in ((variants[0], trials[0]), (variant, trial)) if not tried.agrees
            ]
            moves, divergence = None, None
            if unusable:
                value, tried = unusable[0]
                why = "the training turns to NaN" if tried.nonfinite else "the training does not repeat"
                reason = f"With {variant.setting}={value}: {tried.failure or why}."
            elif variant.num_workers is not None and not trial.has_loader:
                reason = "The script went through no DataLoader of torch, so nothing was varied."
            else:
                comparison = compare_stored(self._scratch, trials[0].runs[0], trial.runs[0])
                moves, reason, divergence = not comparison.equal, comparison.reason, comparison.divergence
            variations.append(Variation(variant.setting, variant.value, variants[0].value, moves, reason, divergence))
        return variations

    def _trial(
        self, settings: Settings, remedies: Sequence[str], count: int, store: Store, variant: Variant | None = None
    ) -> _Trial:
        """Run the job up to `count` times, stopping at the first run that fails or disagrees with the first."""
        runs: list[Run] = []
        variables, experiment, has_loader = variant.variables if variant else {}, self._experiment, False
        if variant and variant.num_workers is not None:
            experiment = experiment | {"num_workers": variant.num_workers}
        while len(runs) < count:
            label = f"run {len(runs) + 1} of up to {count}" + (f" with {' and '.join(remedies)}" if remedies else "")
            announce(label)
            is_first = store is self._store and not runs
            first_run = runs[0].run if runs else None
            with Execution(
                settings,
                first_run=first_run,
                remedies=remedies,
                experiment=experiment,
                variables=variables,
                show_output=is_first,
            ) as execution:
                runs.append(train_and_store(execution, label, data_from=self._store, into=store))
                has_loader = LOADER in execution.sites
            if not runs[-1].complete:
                break
            comparison = compare_stored(store, runs[0], runs[-1])
            if not comparison.equal:
                return _Trial(runs, comparison)
        return _Trial(runs, has_loader=has_loader)
