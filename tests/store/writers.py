"""Forks cheap writers from one warm process: `python -m tests.store.writers SCENARIO STORE`. Prints JSON."""

import json
import os
import random
import resource
import signal
import sys
import time
import traceback
from datetime import UTC, datetime
from pathlib import Path

from tests.store.making import add_run, verdict_on
from trainprint.core.errors import StoreError
from trainprint.jobs.prune import prune
from trainprint.store.baselines import promote
from trainprint.store.store import Store

NOBODY = 65534


def fork(work):
    """The child's id, and the lines that it says."""
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        return child, os.fdopen(reading)
    try:
        work(lambda message: os.write(writing, json.dumps(message).encode() + b"\n"))
    except BaseException:
        os.write(writing, json.dumps({"failure": traceback.format_exc()[-2000:]}).encode() + b"\n")
    os._exit(0)


def finish(child, lines):
    with lines:
        said = [json.loads(line) for line in lines]
    os.waitpid(child, 0)
    return said


def kills(location):
    """Each writer adds and promotes runs without end, and says what it has finished."""
    chance, said = random.Random(1), []
    store = Store(location)
    for _ in range(2):
        started = time.monotonic()
        promote(store, add_run(store), "")
        one_round = time.monotonic() - started

    for number in range(200):

        def work(say, number=number):
            say({"started": number})
            while True:
                run = add_run(store, bits=number // 2)
                say({"run": run.run})
                say({"move": promote(store, run, "").number})

        child, lines = fork(work)
        lines.readline()
        time.sleep(chance.uniform(0, 3 * one_round))
        os.kill(child, signal.SIGKILL)
        said += finish(child, lines)
    return said


def race(location, agreeing):
    """Sixteen first runs. All have seen that there is no baseline before any of them creates one."""
    from trainprint.store import baselines

    warm = Store(Path(os.environ["TMPDIR"], "warm"))
    verdict_on(warm, add_run(warm))
    gate, opener = os.pipe()
    publish = baselines.Baselines.publish

    def start(number):
        def work(say):
            def publish_together(self, state):
                if self.number == 0:
                    say("ready")
                    os.read(gate, 1)
                return publish(self, state)

            baselines.Baselines.publish = publish_together
            store = Store(location)
            run = add_run(store, node=f"node{number}", bits=0 if agreeing == "agree" else number)
            check = verdict_on(store, run)
            store.add_check(check)
            say({"run": run.run, "verdict": check.verdict, "baseline": check.baseline})

        return fork(work)

    children = [start(number) for number in range(16)]
    first_words = [json.loads(lines.readline()) for _, lines in children]
    os.write(opener, bytes(16))
    said = [message for child in children for message in finish(*child)]
    return [word for word in first_words if word != "ready"] + said


def beside_prune(location):
    """Writers keep reviving traces that only old runs name, while a pruner deletes those runs."""
    store = Store(location)

    def write(say, number):
        for bits in range(12):
            add_run(store, bits=bits, days_old=9)
            time.sleep(0.003 * number)
            store.verify_traces(run := add_run(store, bits=bits, days_old=-1))
            say({"run": run.run})

    writers = [fork(lambda say, number=number: write(say, number)) for number in range(2)]
    pruned = 0
    while not all(os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) for child, _ in writers):
        pruned += len(prune(store, datetime.now(UTC)).runs)
    return [{"pruned": pruned}] + [message for writer in writers for message in finish(*writer)]


def hindered(location, hindrance):
    """What each way of writing says when the disk takes no more, or the store may only be read."""
    os.chdir(location)
    # Through the working directory, since the folders above the store may be closed to another user.
    store = Store("/proc/self/cwd")
    run = store.find_run("latest")
    again = type(run)(**{**vars(run), "run": run.run[:-8] + "0" * 8})
    store.verify_traces(run)
    type(run).to_table([run])
    if hindrance == "full":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    elif os.getuid() == 0:
        os.setuid(NOBODY)
    said = []
    for attempt in (store.files.require_writable, lambda: store.add_run(again), lambda: promote(store, run, "")):
        try:
            attempt()
            said.append("it worked")
        except StoreError as error:
            said.append(str(error))
    return [*said, store.find_run("latest").run]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
