"""A fork server: `python server.py FOLDER NAME`. routing.py says what it is for.

It imports its libraries once. For each stand-in that connects, it forks a process that does what Python would have done
with the stand-in's command.
"""

import atexit
import contextlib
import gc
import importlib
import json
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import types
from pathlib import Path

import routing


def serve(listener, folder):
    """Return only in a forked process, with its request."""
    owner = json.loads((folder / "setup.json").read_text())["owner"]
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    stand_ins = {}
    while folder.exists() and _exists(owner):
        for ready in select.select([listener, woken, *stand_ins.values()], [], [], 1)[0]:
            if ready is woken:
                woken.recv(4096)
                _report_exits(stand_ins)
            elif ready is not listener:
                # A stand-in says nothing after its request, so it has ended.
                pid = next(pid for pid, connection in stand_ins.items() if connection is ready)
                _kill(pid)
                stand_ins.pop(pid).close()
            elif request := _accept(listener, stand_ins):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (listener, woken, wake, *stand_ins.values()):
                    each.close()
                return request
    for pid in stand_ins:
        _kill(pid)
    os._exit(0)


def _accept(listener, stand_ins):
    connection, _ = listener.accept()
    streams = []
    try:
        streams = socket.recv_fds(connection, 1, 3)[1]
        with connection.makefile("rb") as file:
            request = marshal.load(file)
    except (EOFError, OSError):
        # The stand-in was killed as it started.
        connection.close()
    else:
        pid = os.fork()
        if pid == 0:
            os.setsid()
            connection.close()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            return request
        stand_ins[pid] = connection
        _tell(connection, pid)
    finally:
        for stream in streams:
            os.close(stream)
    return None


def _report_exits(stand_ins):
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            if pid in stand_ins:
                _tell(stand_ins[pid], os.waitstatus_to_exitcode(status))


def _tell(connection, number):
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % number)


def _kill(pid):
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)


def _exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def become(words, cwd, environment):
    """Take on the state of a new interpreter that was started with this command, and run the command."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    # A real process that sets no seed draws other numbers each time. Python's own generator sees to that itself.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()

    flags, kind, target, arguments = routing.parse_command(words)
    sys.orig_argv, sys.argv = words, [target if kind == "file" else kind, *arguments]
    sys.dont_write_bytecode |= "-B" in flags
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if attach_folder := routing.split_python_path(environment)[0]:
        sys.path.insert(0, attach_folder)
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    if "-P" not in flags:
        sys.path.insert(0, {"-m": cwd, "-c": "", "file": os.path.dirname(os.path.realpath(target))}[kind])

    if kind == "-m":
        runpy._run_module_as_main(target)
    elif kind == "-c":
        exec(compile(target, "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(target)
        try:
            exec(compile(Path(target).read_bytes(), main.__file__, "exec"), vars(main))
        finally:
            del main.__file__


def run_and_exit(request):
    """End as the interpreter does, but without taking the libraries apart, which takes half a second."""
    code = 0
    try:
        become(*request)
    except SystemExit as leaving:
        code = leaving.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException as error:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        sys.excepthook(type(error), error, error.__traceback__)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    # This closes the files that the program left open.
    vars(sys.modules["__main__"]).clear()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    # A run's platform would count these as the script's own modules.
    del sys.path[0], sys.modules["routing"]
    this_module = sys.modules["__main__"]
    folder, name = Path(sys.argv[1]), sys.argv[2]
    gc.disable()
    for module in routing.SERVERS[name][0]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    routing.install(folder)
    listener = socket.create_server(str(folder / name), family=socket.AF_UNIX)
    if os.fork():
        os._exit(0)
    run_and_exit(serve(listener, folder))
