"""The pages in a real browser."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.browser import HOSTILE, HOSTILE_NODE, Tab, chromium
from tests.store.making import add_run
from tests.support import SMALL, Cli
from trainprint.core.verdict import Next, Verdict
from trainprint.report import charts
from trainprint.store.fleets import add_fleet
from trainprint.store.records import Check, new_id
from trainprint.store.store import Store


@pytest.fixture(scope="module")
def visit():
    with chromium() as browser:
        yield lambda path: Tab(browser).open(Path(path).as_uri())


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
    assert (page.locator(".nodes a").count(), page.locator(".nodes .corrupt").count()) == (10_000, 99)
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


def test_one_verdict_is_counted_as_one_and_drawn_on_an_axis_of_hours(cli, visit, tmp_path):
    Store(cli.store).add_check(row(new_id(), "n1", "match", checked=datetime(2026, 3, 5, 12, tzinfo=UTC)))
    page = visit(cli("report", "--node", "n1", "-o", tmp_path / "node.html").json["report"])
    assert "1 verdict, of which 0" in page.inner_text("#history")
    assert "12:00" in page.locator(".desktop text").all_text_contents()


def test_the_report_of_a_run_that_only_a_fleet_check_judged_has_its_verdict(cli, visit, tmp_path):
    bad = [add_run(Store(cli.store), node=f"n{number}", bits=bits) for number, bits in enumerate("xxy")][-1]
    cli("fleet", "check")
    page = visit(cli("report", bad.run, "-o", tmp_path / "run.html").json["report"])
    assert (page.inner_text("h1"), page.locator("a[href]").count()) == ("CORRUPT", 0)


def test_a_name_in_a_chart_stays_text(visit, tmp_path):
    names = ["</text><script>1</script>"[:19], "$\\frac$", "a  1.23456"]
    svg = charts.fleet_chart_svg([row("id", name, "match") for name in names])
    (tmp_path / "chart.html").write_text(f'<div style="overflow:auto">{svg}</div>')
    assert set(names) < set(visit(tmp_path / "chart.html").locator("text").all_text_contents())


def test_a_diff_plots_error_against_tolerance(cli, visit):
    cli("record", *SMALL, f"name={HOSTILE}")
    result = cli("diff", "latest", "workload.learning_rate=0.5").json
    page = visit(result["report"])
    assert page.inner_text("h1") == "DIFFERENT"
    assert result["first"]["tensor"] in page.locator(".place dd").all_inner_texts()
    (drawn,) = page.locator("svg").all_text_contents()
    assert "tolerance" in drawn and "error" in drawn
