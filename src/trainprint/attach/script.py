"""Records the training of one of a script's processes, and ends its trace when the process ends."""

import atexit
import multiprocessing.util
import os
import sys

import torch

from trainprint.attach.script_hooks import ScriptHooks
from trainprint.core.plan import Plan
from trainprint.recorder.operators import trace_operators
from trainprint.recorder.platform import PlatformReader
from trainprint.recorder.recorder import Recorder
from trainprint.recorder.sources import Sources
from trainprint.recorder.spool import Spool


class ScriptRecording:
    def __init__(self, plan: Plan, sources: Sources) -> None:
        self._plan = plan
        platform = PlatformReader(lambda: {"threads_in_use": torch.get_num_threads()}, sources)
        self._recorder = Recorder(plan, Spool(plan.folder), platform)
        self._hooks = ScriptHooks(self._recorder, self._after_step)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            self._recorder.summary.local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])

    def install(self) -> None:
        trace_operators(self._recorder, self._hooks)
        if self._plan.sketches:
            from trainprint.sketches.alterations import alter_process
            from trainprint.sketches.sketcher import Sketcher

            alter_process(self._plan)
            self._recorder.observer = Sketcher(self._recorder, self._hooks.other_models.alive)
        self._hooks.install()
        atexit.register(self._close)

    def _after_step(self) -> None:
        step = self._recorder.summary.last_step
        if step == self._plan.first_step:
            # A process that multiprocessing forked runs no atexit handlers.
            multiprocessing.util.Finalize(None, self._close, exitpriority=0)
        if step == self._plan.last_step:
            self._close()
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                torch.distributed.barrier()
            sys.stdout.flush()
            sys.stderr.flush()
            # Not by an exception: the script could catch it, or save this short training over a real one.
            os._exit(0)

    def _close(self) -> None:
        if not self._hooks.active:
            return
        self._hooks.active = False
        if error := getattr(sys, "last_value", None):
            self._recorder.close("crashed", f"the script raised {type(error).__name__}: {error}"[:2000].rstrip(": "))
        else:
            self._hooks.finish()
            self._recorder.close("complete")
