"""One execution of a job: its scratch folder and its processes, from the plan to the stored run."""

import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from trainprint.core.errors import UsageError
from trainprint.core.experiment import SITES_FILE, Experiment
from trainprint.core.job_dir import NODELIST, STUCK, JobDir
from trainprint.core.node_names import local_node_name
from trainprint.core.overwritten import put_back
from trainprint.core.places import Device, DeviceFault
from trainprint.core.platform import Platform
from trainprint.core.settings import CheckpointSettings, Settings
from trainprint.core.signals import signals_deferred
from trainprint.core.workload_spec import WorkloadSpec
from trainprint.launch.launchers import (
    SCRIPT_LOG,
    environment,
    launch_ranks,
    launch_script,
    launch_single,
    make_folder,
)
from trainprint.launch.multi_node import MultiNodeJob, multi_node_position
from trainprint.launch.plans import make_plan
from trainprint.launch.post_mortem import find_device_fault
from trainprint.launch.processes import Ending
from trainprint.launch.ranks import Launcher, Ranks
from trainprint.launch.scratch import removed_afterwards
from trainprint.recorder.hashing import hash_paths
from trainprint.recorder.shared_paths import SharedPaths
from trainprint.recorder.sink import Summary
from trainprint.recorder.spool import SPOOL_SUFFIX, newest_step, read_summaries
from trainprint.store.records import Run, new_id, time_of
from trainprint.store.store import Store
from trainprint.training.job import DATA_FILE, Job

if TYPE_CHECKING:
    from trainprint.datasets.cache import PreparedData

Progress = Callable[[int, int | None], None]
"""Takes the step reached and the number of the last, where that is known."""
_POLL_SECONDS = 0.1
# Before the first step of several ranks, which load torch side by side and must find each other.
_MIN_STARTING_SECONDS = 60
_LOG_BYTES_KEPT = {True: 1 << 13, False: 1 << 20}
_INTERRUPTED = Ending("incomplete", "was interrupted by Ctrl-C or SIGTERM")


class Execution:
    """A context manager. Entering it lets a built-in workload's processes load torch while the caller prepares."""

    def __init__(
        self,
        settings: Settings,
        *,
        rerun_of: str | None = None,
        first_run: str | None = None,
        remedies: Collection[str] = (),
        operators: dict[str, Any] | None = None,
        sketches: dict[str, Any] | None = None,
        measured_steps: list[int] | None = None,
        experiment: Experiment | None = None,
        variables: Mapping[str, str | None] = {},
        show_output: bool = True,
        multi_node_job: MultiNodeJob | None = None,
    ) -> None:
        """`remedies` are imposed on top of the settings. `variables` are set in the environment, or unset if None.

        `first_run` is an earlier run of the same job, whose output this one should not read. It defaults to `rerun_of`.
        """
        self._first_run = first_run or rerun_of
        # A repeat must not overwrite what the first execution saved.
        self.settings = (
            settings.model_copy(update={"checkpoint": CheckpointSettings(), "calibrate": False})
            if rerun_of
            else settings
        )
        self._rerun_of, self._remedies, self._operators = rerun_of, remedies, operators
        self._sketches = sketches or ({"rung": "native", "noise": 0.0} if self.settings.calibrate else None)
        self._measured_steps, self._experiment = measured_steps, experiment
        self._variables, self._show_output = variables, show_output
        self.multi_node_job = multi_node_job
        self._nodelist: str | None = None
        self._launch: Launcher | None = None
        self._ending: Ending | None = None
        self._failed_nodes: list[str] = []
        self._is_offered = False
        self._shown_bytes = 0

    def __enter__(self) -> Self:
        if self.multi_node_job is None and multi_node_position(self.settings):
            raise UsageError(
                "only 'run' and 'record' span the tasks of an allocation or the hosts of a rendezvous. Start this "
                "command once, on its own: it starts its ranks itself."
            )
        if self._sketches and self.multi_node_job:
            raise UsageError(
                "calibrate cannot span the tasks of an allocation. Start it once, with engine=slurm or mpi."
            )
        with ExitStack() as cleanup:
            folder = make_folder(self.settings, is_local=self.multi_node_job is not None)
            self.folder = cleanup.enter_context(removed_afterwards(folder))
            cleanup.callback(put_back, self.folder)
            cleanup.callback(self._stop)
            self.plan = make_plan(
                self.settings,
                self.folder,
                is_rerun=self._rerun_of is not None,
                first_run_started=time_of(self._first_run) if self._first_run else None,
                remedies=self._remedies,
                operators=self._operators,
                sketches=self._sketches,
                measured_steps=self._measured_steps,
                experiment=self._experiment,
            )
            self.plan.save()
            if self.settings.engine.name == "slurm" and self.multi_node_job is None:
                from trainprint.launch.slurm import require_slurm

                # It is submitted only once the data is ready, or it would hold nodes idle.
                require_slurm(self.settings.engine)
            elif self.settings.workload:
                self._launch = self._start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def train(self, data: "PreparedData | None", progress: Progress) -> None:
        self._id, self._started = new_id(), datetime.now(UTC)
        self._platform = _script_platform(self.settings)
        if self.settings.workload:
            if data:
                (self.folder / DATA_FILE).write_bytes(data.content)
            Job(settings=self.settings, data_hash=data.content_hash if data else None).release(self.folder)
        self._launch = self._launch or self._start()
        try:
            self._ending = self._watch(self._launch, progress)
            self._failed_nodes = self._launch.failed_nodes if isinstance(self._launch, Ranks) else []
        except BaseException as error:
            # Ctrl-C, and SIGTERM as the command line or Prefect raises it, are no instances of Exception.
            self._ending = None if isinstance(error, Exception) else _INTERRUPTED
            raise
        finally:
            with signals_deferred():
                self._stop()
                if JobDir(self.folder).has(NODELIST):
                    self._nodelist = JobDir(self.folder).read(NODELIST)
                self._show_new_output()

    @property
    def has_unstored_steps(self) -> bool:
        """The training has ended or was interrupted, and what it recorded was not yet offered to a store."""
        return self._ending is not None and not self._is_offered and bool(read_summaries(self.folder))

    @property
    def sites(self) -> list[str]:
        """Those that the script reported in an experiment."""
        return SharedPaths(self.folder, SITES_FILE).read()

    @property
    def settings_as_run(self) -> Settings:
        """The settings with the nodes that Slurm chose, since a rerun or a replay must meet the same hardware."""
        if self._nodelist is None:
            return self.settings
        engine = self.settings.engine.model_copy(update={"nodelist": self._nodelist})
        return self.settings.model_copy(update={"engine": engine})

    def rerun(self, run_id: str, *, show_output: bool = True, nonfinite_step: int | None = None) -> "Execution":
        """Return another execution of the same job on the same nodes. It measures all that leads to a NaN."""
        measured = None if nonfinite_step is None else [nonfinite_step - self.settings.check_frequency, nonfinite_step]
        return Execution(
            self.settings_as_run,
            rerun_of=run_id,
            measured_steps=measured,
            show_output=show_output,
            multi_node_job=self.multi_node_job,
        )

    def store(self, store: Store) -> Run:
        """Store the run. If the training found a mistake in the settings, raise UsageError and store nothing."""
        from trainprint.ingest.storing import store_or_keep

        return store_or_keep(store, self._add_to)

    def _add_to(self, store: Store) -> Run:
        from trainprint.ingest.runs import ingest_run
        from trainprint.ingest.sketches import read_job_sketches
        from trainprint.store.sketches import write_sketches

        self._is_offered = True
        settings, ending = self.settings_as_run, self._ending
        assert ending is not None
        summaries = [summary for summary, _ in read_summaries(self.folder)]
        for summary in summaries:
            if summary.status == "refused":
                raise UsageError(summary.error)
            if summary.fault_problem and summary.status == "complete" and ending is not _INTERRUPTED:
                raise UsageError(f"the fault was not planted: {summary.fault_problem}")
        if self.plan.fault and summaries and self.plan.fault["rank"] >= max(each.world_size for each in summaries):
            raise UsageError(f"the fault was not planted: there is no rank {self.plan.fault['rank']}")
        subject = "the script" if settings.script else "the training"
        draft = Run(
            run=self._id,
            name=settings.name,
            node=_node(settings, [summary.host for summary in summaries]),
            started=self._started,
            status="complete" if ending.status == "exited" else ending.status,
            error=ending.error and f"{subject} {ending.error}",
            workload=WorkloadSpec(settings.identity(), remedies=sorted(self._remedies) or None),
            platform=Platform(self._platform),
            faulted=self.plan.fault is not None,
            dry=settings.dry_run,
            rerun_of=self._rerun_of,
            failed_nodes=self._failed_nodes,
            settings=settings.model_dump(mode="json"),
        )
        run = ingest_run(store, self.folder, draft, warmup=settings.warmup, engine=settings.engine)
        if run.device.name is None and ":" in settings.device:
            run = replace(run, device=Device(settings.device))
        if not (run.complete or run.device_fault or ending is _INTERRUPTED):
            run = replace(run, device_fault=self._device_fault(run, summaries))
        logs = {path.name: _tail(path, _LOG_BYTES_KEPT[run.complete]) for path in sorted(self.folder.glob("*.log"))}
        store.add_logs(run.run, {name: text for name, text in logs.items() if text or len(logs) > 1})
        if self._sketches and (sketches := read_job_sketches(self.folder)):
            write_sketches(store, run.run, "native", sketches)
        store.add_run(run)
        return run

    def _device_fault(self, run: Run, summaries: list[Summary]) -> DeviceFault | None:
        """Examine this host's GPUs, if the training that failed ran on it."""
        engine, names = self.settings.engine, (self.settings.node, local_node_name())
        here = [summary for summary in summaries if summary.host in names]
        may_be_elsewhere = (engine.name == "slurm" or engine.hostfile) and self.multi_node_job is None
        if self.settings.device == "cpu" or (may_be_elsewhere and not here):
            return None
        devices = [Device.from_json(summary.device) for summary in here if summary.device]
        fault = find_device_fault(devices, is_stuck=JobDir(self.folder).has(STUCK))
        return replace(fault, nodes=[here[0].host]) if fault and here and len(run.nodes) > 1 else fault

    def _start(self) -> Launcher:
        settings, plan = self.settings, self.plan
        if settings.workload is None:
            return launch_script(settings, plan, environment(plan, self._variables))
        if settings.engine.name == "single":
            return launch_single(plan, self._variables)
        if job := self.multi_node_job:
            return Ranks(job.launch(settings, plan), self.folder, settings.engine.ranks, job.nodes_of_ranks(settings))
        return Ranks(launch_ranks(settings, plan, self._variables), self.folder, settings.engine.ranks)

    def _watch(self, launch: Launcher, progress: Progress) -> Ending:
        written, step, last_step = 0, 0, self.plan.last_step
        to_start = max(self.settings.timeout, _MIN_STARTING_SECONDS if isinstance(launch, Ranks) else 0)
        deadline = time.monotonic() + to_start
        while (ending := launch.wait(_POLL_SECONDS)) is None:
            self._show_new_output()
            spools = list(self.folder.glob(f"*{SPOOL_SUFFIX}"))
            if (size := sum(spool.stat().st_size for spool in spools)) > written:
                written, deadline = size, time.monotonic() + self.settings.timeout
                step = max(step, *map(newest_step, spools))
                if last_step is None and self.settings.workload:
                    last_step = next((summary.planned_steps for summary, _ in read_summaries(self.folder)), None)
                progress(step, last_step)
            elif launch.is_queued:
                deadline = time.monotonic() + to_start
            elif time.monotonic() > deadline:
                waited = self.settings.timeout if written else to_start
                who = f": {launch.find_hung()}" if isinstance(launch, Ranks) else ""
                return Ending("timed_out", f"took no step for {waited:g} s (timeout), and was stopped{who}")
        return ending

    def _stop(self) -> None:
        launch, self._launch = self._launch, None
        if launch:
            launch.stop()

    def _show_new_output(self) -> None:
        if self._show_output and (self.folder / SCRIPT_LOG).exists():
            with (self.folder / SCRIPT_LOG).open("rb") as log:
                log.seek(self._shown_bytes)
                text = log.read()
            self._shown_bytes += len(text)
            print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def _node(settings: Settings, hosts: list[str]) -> str:
    """Return the host of the first rank, which need not be where the command ran, unless the user named the node."""
    is_named = settings.node != local_node_name() and settings.node not in hosts
    return settings.node if settings.engine.name == "single" or is_named or not hosts else hosts[0]


def _script_platform(settings: Settings) -> dict[str, Any]:
    if not settings.script:
        return {}
    declared = [path for path in (settings.data.train, settings.data.eval) if path]
    try:
        # The interpreter's path differs between nodes and environments, and says nothing that the versions do not.
        return {"arguments": settings.script[1:], "declared_data": hash_paths(declared) if declared else None}
    except OSError as error:
        raise UsageError(f"cannot read the data {error.filename}: {error.strerror}") from error


def _tail(path: Path, max_bytes: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - max_bytes))
        return file.read()
