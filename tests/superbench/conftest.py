import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from trainprint.cli.main import main


@pytest.fixture
def result(tmp_path, monkeypatch, capsys):
    """Runs `trainprint result` in a scratch folder, on nodes and rules given as objects, text or bytes."""
    monkeypatch.chdir(tmp_path)

    def save(name, content, encode):
        content = content if isinstance(content, str | bytes) else encode(content)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def as_lines(nodes):
        return "".join(json.dumps({**values, "node": node}) + "\n" for node, values in nodes.items())

    def as_yaml(rules):
        rules = {name: {"categories": name.title(), **rule} for name, rule in rules.items()}
        return yaml.safe_dump({"superbench": {"rules": rules}}, sort_keys=False)

    def run(command, nodes, rules, *flags, baseline=None, trimming=None, file_format=None):
        words = ["result", command, "-d", save("data.jsonl", nodes, as_lines), "--output-dir", "out", *flags]
        words += ["-sr" if command == "generate-baseline" else "-r", save("rules.yaml", rules, as_yaml)]
        if baseline is not None:
            words += ["-b", save("baseline.json", baseline, lambda values: json.dumps(values, indent=2))]
        if trimming:
            words += ["-dr", save("trimming.yaml", trimming, as_yaml)]
        if file_format or command == "diagnosis":
            words += ["--output-file-format", file_format or "json"]
        for stale in Path("out").glob("*"):
            stale.unlink()
        code = main(words)
        printed, path = capsys.readouterr(), next(Path("out").glob("*"), None)
        text = path.read_text("utf-8") if path and path.suffix != ".xlsx" else None
        data = json.loads(text, parse_constant=pytest.fail) if path and path.suffix == ".json" else None
        details = {row["index"]: row["diagnosis/issue_details"] for row in data} if isinstance(data, list) else None
        return SimpleNamespace(
            code=code, out=printed.out, err=printed.err, path=path, text=text, data=data, details=details
        )

    return run
