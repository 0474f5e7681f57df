"""Runs that go through the real spool and intake, without the cost of torch."""

import hashlib
import io
import json
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

from trainprint.cli.main import main
from trainprint.core.platform import Platform
from trainprint.core.workload_spec import WorkloadSpec
from trainprint.digests.value import DIGEST_BYTES
from trainprint.ingest.runs import ingest_run
from trainprint.recorder.sink import Summary
from trainprint.recorder.spool import Spool
from trainprint.store.records import Check, Run, id_floor, new_id
from trainprint.verdicts.group import Attempt
from trainprint.verdicts.judge import judge
from trainprint.verdicts.policy import Policy

POLICY = Policy()
KEYS = [["activation", "fc", "float32", [2, 3]], ["loss", "", "float32", []], ["weight", "fc.weight", "float32", [3]]]


def dated_id(days_old):
    return id_floor(datetime.now(UTC) - timedelta(days=days_old)) + new_id()[-8:]


def sealed_run(store, *, bits=0, name="job", node="node", torch="1", days_old=0, steps=3, is_script=False, **fields):
    """Its traces are stored, and the run itself is not yet. Equal `bits` give equal traces."""
    workload = WorkloadSpec({"script" if is_script else "model": name}, determinism="strict")
    draft = Run(
        run=dated_id(days_old),
        name=name,
        node=node,
        started=datetime.now(UTC) - timedelta(days=days_old),
        status="complete",
        workload=workload,
        platform=Platform(torch=torch, device_model=fields.pop("device_model", "A")),
        **fields,
    )
    with tempfile.TemporaryDirectory() as folder:
        spool = Spool(folder)
        for step in range(1, steps + 1):
            digests = hashlib.shake_128(f"{bits} {step}".encode()).hexdigest(DIGEST_BYTES * len(KEYS))
            block = {"step": step, "ids": [0, 1, 2], "digests": digests, "loss": 1 / step, "time_ms": 2.0}
            extras = {"keys": KEYS} if step == 1 else {"sizes": [[2, 1.5, 0]]}
            spool.append(block | extras | {"rng": {"torch": f"{bits}{step}"}})
        spool.save(Summary(status="complete", last_step=steps))
        spool.close()
        return ingest_run(store, Path(folder), draft, warmup=0)


def add_run(store, **options):
    run = sealed_run(store, **options)
    store.add_run(run)
    return run


def add_changed(store, changes, **options):
    run = replace(sealed_run(store, **options), **changes)
    store.add_run(run)
    return run


def add_check(store, run, verdict="match", *, days_old=0, **fields):
    check = Check(
        dated_id(days_old), datetime.now(UTC), verdict, "none", 0, "why", run.name, run.node, run.run, **fields
    )
    store.add_check(check)
    return check


def verdict_on(store, run):
    return judge(store, Attempt(run), POLICY)


def cli(store, *words):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = main([*map(str, words), "--store", store if isinstance(store, str) else store.location])
    assert "Traceback" not in err.getvalue(), err.getvalue()
    document = json.loads(out.getvalue()) if "--json" in words else None
    return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue(), json=document)


def paths_in(store):
    return {entry.path for entry in store.files.walk("")}


def flip(path, offset=None, bit=0):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2 if offset is None else offset] ^= 1 << bit
    Path(path).write_bytes(content)
