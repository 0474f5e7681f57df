"""The manual's examples, run as they are written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import ROOT
from trainprint.cli.main import build_parser, main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The others' examples need a cluster or the user's own files. Their commands are parsed here, and tested elsewhere.
GUIDES = ("accept-nodes", "diff", "findings", "gate-an-upgrade", "guard", "probe", "reproduce")
RUNNABLE = ["README.md", *(f"docs/{guide}.md" for guide in GUIDES)]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shell_lines(page):
    return [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]


@pytest.mark.parametrize("name", RUNNABLE)
def test_the_examples_run(name, tmp_path, monkeypatch, capsys, forked_audit):
    if "ATEN_CPU" in "".join(shell_lines(ROOT / name)) and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("there is one instruction set here")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    script, *programs = blocks(ROOT / name, "python") or [""]
    (tmp_path / "train.py").write_text(script)
    for line in shell_lines(ROOT / name):
        words = shlex.split(line.replace("$PWD", str(tmp_path)), comments=True)
        if words[0] == "export":
            monkeypatch.setenv(*words[1].split("="))
            continue
        with monkeypatch.context() as patch:
            while words[0] != "trainprint":
                patch.setenv(*words.pop(0).split("="))
            # tests/flows has the embedded server, which costs more than any of these trainings.
            quick = ["orchestrator=none"] if words[1] in ("run", "record") else []
            quick += ["workload.seconds=0"] if words[1] == "probe" else []
            assert main([words[1], *quick, *words[2:]]) == ("# exits 1" in line), (line, capsys.readouterr())
    printed = " ".join(capsys.readouterr().out.split())
    for shown in blocks(ROOT / name, "text"):
        assert " ".join(shown.split()) in printed
    for program in programs:
        subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for line in [*shell_lines(page), *re.findall(r"^    (.*trainprint [a-z].*)", page.read_text(), re.MULTILINE)]:
        words = shlex.split(re.split(r" -- | [|>&]", line)[0], comments=True)
        if "trainprint" in words:
            _, rest = build_parser().parse_known_args(words[words.index("trainprint") + 1 :])
            assert not [word for word in rest if word.startswith("-")], line
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text())):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_help_loads_nothing_slow_and_completion_offers_the_commands(tmp_path):
    program = "import sys, trainprint.cli.main as m; m.build_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy", "pyarrow", "pydantic", "hydra", "prefect", "rich"} & set(loaded)
    asked = {"_ARGCOMPLETE": "1", "COMP_LINE": "trainprint baseline pro", "COMP_POINT": "23"}
    asked["_ARGCOMPLETE_STDOUT_FILENAME"] = str(tmp_path / "offered")
    subprocess.run([sys.executable, "-m", "trainprint"], env=os.environ | asked, check=True)
    assert (tmp_path / "offered").read_text().split() == ["promote"]
