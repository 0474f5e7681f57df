"""The pytest plugin: the `trainprint_golden` fixture and the `--trainprint-update` flag.

pytest loads this in every project that has trainprint installed, so it imports nothing slow.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from trainprint.pytest_plugin.golden import Golden

_WRITTEN = "trainprint_golden_written"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("trainprint").addoption(
        "--trainprint-update", action="store_true", help="write the golden files of trainprint_golden anew"
    )


@pytest.fixture
def trainprint_golden(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> "Golden":
    """Call it with a command or a function that trains. It fails unless the training matches its golden file."""
    from trainprint.pytest_plugin.golden import Golden

    def note_written(path: Path) -> None:
        # A test's properties reach the main process from xdist's workers too.
        request.node.user_properties.append((_WRITTEN, str(path)))

    return Golden(
        request.path.parent / "goldens" / request.path.stem,
        request.node.nodeid.partition("::")[2].replace("::", "."),
        tmp_path_factory.mktemp("trainprint"),
        updates=request.config.getoption("trainprint_update"),
        on_written=note_written,
    )


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = [report for reports in terminalreporter.stats.values() for report in reports]
    properties = [each for report in reports for each in getattr(report, "user_properties", ())]
    for path in sorted({path for name, path in properties if name == _WRITTEN}):
        terminalreporter.write_line(f"trainprint wrote the golden file {path}. Commit it.", yellow=True)
