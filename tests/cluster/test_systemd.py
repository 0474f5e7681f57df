"""The units in deploy/, as systemd reads them. test_hosts.py runs their commands."""

import subprocess

from tests.support import ROOT, program


def test_systemd_finds_no_mistake_in_the_units():
    units = [ROOT / f"deploy/trainprint-{name}.service" for name in ("server", "worker")]
    done = subprocess.run([program("systemd-analyze"), "verify", *units], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
