"""The pages in a real browser."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.store.making import add_run
from tests.support import SMALL, Cli, program
from trainprint.core.verdict import Next, Verdict
from trainprint.report import charts
from trainprint.store.fleets import add_fleet
from trainprint.store.records import Check, new_id
from trainprint.store.store import Store

HOSTILE = "<img src=//127.0.0.1:9/x onerror=alert(1)>\"'</text></svg><script>alert(2)</script> $a^$ {{7*7}}"
HOSTILE_NODE = "</text></svg><script>alert(3)</script>\"'$a^$"
QUIET = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def visit():
    """Opens a file, and fails on any request for something else, console error, dialog or markup of the user's."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)

        def open_page(path):
            page, trouble = browser.new_page(viewport={"width": 1100, "height": 900}), []
            url = Path(path).as_uri()
            page.on("request", lambda asked: asked.url == url or asked.url[:5] == "data:" or trouble.append(asked.url))
            page.on("console", lambda message: trouble.append(message.text))
            page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
            page.goto(url)
            assert trouble == []
            assert page.locator("script, img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 1100
            return page

        yield open_page
        browser.close()


@pytest.fixture(scope="module")
def corrupt(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("pages") / "store")
    names = (f"node={HOSTILE_NODE}", f"name={HOSTILE}")
    cli("check", cli("record", *SMALL, *names).json["run"])
    cli("record", *SMALL, *names, "fault.step=2", "fault.tensor=head.0.weight", "fault.bit=22")
    return cli, cli("check", "latest").json


def test_a_verdict_comes_with_its_page(corrupt, visit):
    page = visit(corrupt[1]["report"])
    assert page.inner_text("h1") == "CORRUPT"
    assert page.inner_text(".subject") == f"{HOSTILE} on {HOSTILE_NODE}"
    assert "Drain this node" in page.inner_text(".next")
    assert page.locator(".place dd").all_inner_texts() == ["2", "head.0.weight", "[0, 0]", "22"]
    drawn = page.locator("svg").all_text_contents()
    assert len(drawn) == 3 and "first difference: step 2" in drawn[0] and "blocks.0.query" in drawn[2]
    assert page.locator("td.pass, td.fail").count() == len(corrupt[1]["expectations"])
    assert page.locator("td.fail").count() == sum(not each["success"] for each in corrupt[1]["expectations"]) > 0


def test_report_makes_the_page_of_a_run_of_two_and_of_one_never_checked(corrupt, visit, tmp_path):
    cli, check = corrupt
    assert visit(cli("report", "-o", tmp_path / "run.html").json["report"]).inner_text("h1") == "CORRUPT"
    page = visit(cli("report", check["baseline"], check["run"], "-o", tmp_path / "two.html").json["report"])
    assert (page.inner_text("h1"), page.locator("svg").count()) == ("DIFFERENT", 3)
    unchecked = add_run(Store(cli.store), days_old=1).run
    assert visit(cli("report", unchecked, "-o", tmp_path / "one.html").json["report"]).inner_text("h1") == "NO VERDICT"


def row(judgement, node, verdict, **fields):
    code, action = {"match": (0, "none"), "corrupt": (1, "drain"), "inconclusive": (3, "retry")}[verdict]
    metrics = {} if code == 3 else {"step_time_p50_ms": random.gauss(100, 2), "throughput": random.gauss(50, 1)}
    check = Check(
        judgement, datetime.now(UTC), Verdict(verdict), Next(action), code, f"why {node}", "lstm", node, metrics=metrics
    )
    return replace(check, **fields)


def test_a_fleet_of_ten_thousand_at_a_glance(cli, visit, tmp_path):
    judgement = new_id()
    rows = [row(judgement, f"gpu{number}", "match" if number % 100 else "corrupt") for number in range(1, 10_000)]
    add_fleet(Store(cli.store), [row(judgement, HOSTILE, "inconclusive", name=HOSTILE), *rows])
    page = visit(cli("report", "--fleet", "-o", tmp_path / "fleet.html").json["report"])
    assert page.inner_text(".subject") == "Fleet of 10,000 nodes"
    assert page.inner_text(".next").startswith("Next: Drain 99: gpu100 gpu200 ")
    assert (page.locator(".nodes i").count(), page.locator(".nodes .corrupt").count()) == (10_000, 99)
    assert page.locator(".nodes .inconclusive").get_attribute("title").startswith(HOSTILE)
    assert (tmp_path / "fleet.html").stat().st_size < 2_000_000


def test_a_nodes_history(cli, visit, tmp_path):
    store = Store(cli.store)
    for days in range(5, 0, -1):
        judgement, checked = new_id(), datetime.now(UTC) - timedelta(days=days)
        add_fleet(store, [row(judgement, node, "match", checked=checked) for node in (HOSTILE, "other")])
    store.add_check(row(new_id(), HOSTILE, "corrupt"))
    page = visit(cli("report", "--node", HOSTILE, "-o", tmp_path / "node.html").json["report"])
    assert page.locator("td .tag").all_inner_texts() == ["corrupt"] + ["match"] * 5
    assert "samples a second" in page.text_content("svg")
    assert cli("report", "--node", "nobody").code == 2


def test_a_name_in_a_chart_stays_text(visit, tmp_path):
    names = ["</text><script>1</script>"[:19], "$\\frac$", "a  1.23456"]
    (tmp_path / "chart.html").write_text(charts.fleet_chart_svg([row("id", name, "match") for name in names]))
    assert set(names) < set(visit(tmp_path / "chart.html").locator("text").all_text_contents())


def test_a_diff_plots_error_against_tolerance(cli, visit):
    cli("record", *SMALL, f"name={HOSTILE}")
    result = cli("diff", "latest", "workload.learning_rate=0.5").json
    page = visit(result["report"])
    assert page.inner_text("h1") == "DIFFERENT"
    assert result["first"]["tensor"] in page.locator(".place dd").all_inner_texts()
    (drawn,) = page.locator("svg").all_text_contents()
    assert "tolerance" in drawn and "error" in drawn
