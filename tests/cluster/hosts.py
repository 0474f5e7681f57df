"""Hosts for tests. Each has its own network, name, processes and mounts, and no route to anything but the others."""

import os
import subprocess
import sys

import pytest

from tests.support import program

ADDRESSES = {name: f"192.0.2.{number}" for number, name in enumerate(("head", "n1", "n2", "n3"), 1)}
# The first process of a host. When its input closes, the kernel ends all the others.
_INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
_NAMESPACES = ("--net", "--uts", "--mount", "--ipc")


class Host:
    def __init__(self, name, folder):
        self.name, self.folder, self._started = name, folder / name, []
        (self.folder / "tmp").mkdir(parents=True)
        self.variables = {key: value for key, value in os.environ.items() if not _is_of_this_machine(key)}
        self.variables |= {"PREFECT_HOME": str(self.folder / "prefect"), "TMPDIR": str(self.folder / "tmp")}
        command = [program("unshare"), *_NAMESPACES, "--pid", "--kill-child", "--mount-proc", sys.executable]
        self._init = subprocess.Popen([*command, "-c", _INIT], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._init.stdout.readline():
            pytest.fail("namespaces are refused here. These tests need root.")
        self.pid = self._init.pid
        # As on Debian, a host's own name resolves to loopback.
        lines = ["127.0.0.1 localhost", *(f"{'127.0.1.1' if n == name else ip} {n}" for n, ip in ADDRESSES.items())]
        (self.folder / "hosts").write_text("\n".join([*lines, ""]))
        self.shell(f"hostname {name}; ip link set lo up; mount --bind hosts /etc/hosts; mount -t tmpfs none /run")

    def entered(self, *words):
        """Return the command that runs `words` on this host."""
        processes = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        return ["nsenter", f"--target={self.pid}", *_NAMESPACES, processes, f"--wdns={self.folder}", *map(str, words)]

    def run(self, *words, text=None, **variables):
        options = {"env": self.variables | variables, "input": text or "", "capture_output": True, "text": True}
        return subprocess.run(self.entered(*words), timeout=900, **options)

    def output(self, *words, **options):
        done = self.run(*words, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def shell(self, line):
        return self.output("sh", "-ec", line)

    def start(self, name, *words, **variables):
        """Start a process, whose output goes to NAME.out and NAME.err."""
        with open(self.folder / f"{name}.out", "w") as out, open(self.folder / f"{name}.err", "w") as err:
            options = {"env": self.variables | variables, "stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self._started.append(subprocess.Popen(self.entered(*words), **options))
        return self._started[-1]

    def read(self, name):
        return (self.folder / name).read_text()

    def plug_into(self, switch):
        switch.shell(f"ip link add name {self.name} type veth peer name eth0")
        subprocess.run(
            ["nsenter", f"--target={switch.pid}", "--net", "ip", "link", "set", "eth0", "netns", str(self.pid)],
            check=True,
        )
        switch.shell(f"ip link set dev {self.name} master bridge0 up")
        self.shell(f"ip address add {ADDRESSES[self.name]}/24 dev eth0; ip link set eth0 up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._init.communicate()
        for process in self._started:
            process.wait()


def _is_of_this_machine(variable):
    return variable.startswith(("AWS_", "GLOO_", "SLURM", "KUBE")) or variable.lower().endswith("_proxy")
