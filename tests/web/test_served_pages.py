"""The pages of a real server, in a real browser. The runs come as from Slurm, with no worker."""

import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from tests.browser import HOSTILE, HOSTILE_NODE, Tab, chromium
from tests.site import PASSWORD, Site
from tests.store.making import add_changed, add_run, cli, dated_id, flip
from trainprint.core.places import Device
from trainprint.report import addresses
from trainprint.store.baselines import promote
from trainprint.store.store import Store


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    try:
        site.start("server", "server", "--port", "0", "--store", "the store")
        site.url = site.greeting("server")["url"]
        yield site
    finally:
        site.stop()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def store(site):
    """Each test empties the server's store, so the server must also forget what it has read."""
    store = Store(site.folder / "the store")
    shutil.rmtree(store.location, ignore_errors=True)
    return store


@pytest.fixture
def tab(site, browser):
    tab = Tab(browser, base_url=site.url, http_credentials={"username": "me", "password": PASSWORD})
    yield tab
    tab.page.close()


def get(site, address, method="GET", auth=("me", PASSWORD), **options):
    return httpx.request(method, site.url + address, auth=auth, trust_env=False, timeout=120, **options)


def night(store, bits, *words, **options):
    """Node n1 has the first bits, and so on. Return the runs."""
    runs = [add_run(store, node=f"n{number}", bits=each, **options) for number, each in enumerate(bits, 1)]
    cli(store, "fleet", "check", *words)
    return runs


def listed(page):
    rows = page.locator("#nodes tbody tr")
    return [tuple(text.split("\t")[:3]) for text in rows.all_inner_texts()]


def paste(store, page, selector):
    """Run the page's command as a shell would read it."""
    words = subprocess.run(["sh", "-c", f"printf '%s\\0' {page.inner_text(selector)}"], capture_output=True, text=True)
    program, *words = words.stdout.split("\0")[:-1]
    assert (program, words[-2:]) == ("trainprint", ["--store", store.location])
    assert cli(store, *words[:-2]).code == 0


def test_no_page_shows_without_the_password_and_none_can_write(site, store, browser, tab):
    bad = night(store, "xxy")[-1]
    before = store.files.walk("")
    pages = [addresses.fleet(), addresses.node("n3"), addresses.baselines(), addresses.run(bad.run)]
    for address in [*pages, addresses.judgement(store.ids("fleets")[0])]:
        assert get(site, address).status_code == 200
        for auth in (None, ("me", "wrong"), ("", PASSWORD)):
            refused = get(site, address, auth=auth)
            assert (refused.status_code, "n3" in refused.text) == (401, False)
        assert get(site, address, "POST").status_code == 405
    assert get(site, "/trainprint/", headers={"Origin": "http://elsewhere.test"}).status_code == 403
    assert get(site, "/trainprint/", auth=None, headers={"Authorization": b"Basic \xff"}).status_code == 401
    stranger = browser.new_page(http_credentials={"username": "me", "password": "wrong"})
    assert (stranger.goto(site.url + "/trainprint").status, "n3" in stranger.content()) == (401, False)
    assert tab.open("/trainprint").inner_text("h1") == "DRAIN 1 NODE"
    assert store.files.walk("") == before


def test_an_empty_store_is_no_pass_and_is_not_created(store, tab):
    page = tab.open(addresses.fleet())
    assert (page.inner_text("h1"), store.location in page.inner_text("header")) == ("UNKNOWN", True)
    assert "has no baseline" in tab.follow("nav >> text=Baselines").inner_text("header")
    assert not Path(store.location).exists()


def test_the_fleet_leads_to_a_node_its_verdict_and_its_runs(store, tab):
    good, _, bad = night(store, "xxy", "--nodes", "n[1-4]")
    page = tab.open(addresses.fleet())
    assert page.inner_text(".next") == "Next: Drain n3"
    assert page.locator("h2").all_inner_texts() == ["To drain", "Silent or unknown", "Every node"]
    assert "First difference at step 1" in page.inner_text("#drain")
    assert listed(page)[:3] == [("n3", "drain", "corrupt"), ("n4", "unknown", "silent"), ("n1", "sound", "baselined")]
    assert (tab.follow("#drain >> text=n3").inner_text("h1"), page.inner_text(".subject")) == ("DRAIN", "n3")
    assert (tab.follow("#faults a").inner_text("h1"), page.locator("svg").count()) == ("CORRUPT", 3)
    assert tab.follow(f"#run >> text={bad.run}").inner_text("h1") == "CORRUPT"
    assert page.url.endswith(bad.run)
    assert tab.follow(f"#run >> text={good.run}").inner_text("h1") == "BASELINED"
    assert tab.follow("#run dl a >> nth=-1").inner_text(".subject") == "Fleet of 4 nodes"
    assert "has not reported" in tab.follow("td >> text=n4").inner_text("header")


def test_a_node_is_drained_until_the_pages_command_clears_it(store, tab):
    bad = night(store, "xxy")[-1]
    cli(store, "fleet", "check")
    cli(store, "check", add_run(store, node="n3", bits="x").run)
    page = tab.open(addresses.node("n3"))
    assert (page.inner_text("h1"), page.inner_text(".next")) == ("DRAIN", "Next: Drain this node.")
    assert page.locator("#history .tag").all_inner_texts() == ["match", "corrupt"]
    paste(store, page, "#faults pre")
    assert (tab.open(page.url).inner_text("h1"), page.locator("#faults").count()) == ("UNKNOWN", 0)
    assert page.locator("#history .tag").all_inner_texts() == ["cleared", "match", "corrupt"]
    assert "lifting 1 fault: what was done" in page.inner_text("#history")
    assert tab.open(addresses.fleet()).inner_text("h1") == "SOUND"
    assert listed(page)[0] == ("n3", "unknown", "cleared")
    cli(store, "check", add_run(store, node="n3", bits="x").run)
    assert tab.open(addresses.node("n3")).inner_text("h1") == "SOUND"
    assert tab.open(addresses.run(bad.run)).inner_text("#now").endswith("n3 is now sound")


def test_every_node_has_the_state_that_health_gives(store, tab):
    promote(store, add_run(store, node="n0", bits="x", days_old=9), "trusted")
    for node, options in {
        "good": {},
        "bad": {"bits": "y"},
        "drifting": {"bits": "z", "torch": "2"},
        "drilled": {"bits": "y", "faulted": True},
        "old": {"days_old": 3},
        "ahead": {"days_old": -1},
    }.items():
        cli(store, "check", add_run(store, node=node, **{"bits": "x"} | options).run)
    for max_age in ("24h", "7d"):
        states = {node: state for node, state, _ in listed(tab.open(addresses.fleet(max_age=max_age)))}
        for node, state in states.items():
            assert cli(store, "health", "--node", node, "--max-age", max_age, "--json").json["state"] == state
        old = "sound" if max_age == "7d" else "unknown"
        assert states == {"good": "sound", "bad": "drain", "drifting": "review", "old": old, "ahead": "unknown"}
        assert tab.follow("#nodes td >> text=old").inner_text("h1").lower() == old
    assert "This is a drill" in tab.open(addresses.node("drilled")).inner_text("#history")


def test_search_and_filters_work_by_keyboard(store, tab):
    for node in ("a1", "a2", "a3"):
        add_changed(store, {"device": Device("cuda:0", "B", f"GPU-{node}")}, node=node, name="other", device_model="B")
    night(store, "xxyx")
    page = tab.open(addresses.fleet())
    for _ in range(12):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.name") == "search":
            break
    assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
    page.keyboard.type("N[2-3]")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert [row[0] for row in listed(page)] == ["n3", "n2"]
    assert [row[0] for row in listed(tab.open(addresses.fleet(search="gpu-a2")))] == ["a2"]
    for name, value, nodes in (
        ("verdict", "corrupt", ["n3"]),
        ("workload", "other", ["a1", "a2", "a3"]),
        ("platform", "A, torch 1", ["n3", "n1", "n2", "n4"]),
    ):
        tab.open(addresses.fleet()).select_option(f"[name={name}]", value)
        assert [row[0] for row in listed(tab.follow("button"))] == nodes
        assert page.inner_text("h1") == "DRAIN 1 NODE"
    marks = "[...document.querySelectorAll('.nodes a')].map(each => getComputedStyle(each, '::after').content)"
    assert page.evaluate(marks) == ["none"] * 5 + ['"\u00d7"', "none"]


def test_each_gpu_has_its_own_verdict(store, tab):
    night(store, "xxx")
    for gpu, bits in enumerate("xy"):
        add_changed(store, {"device": Device(f"cuda:{gpu}", "H100", f"GPU-{gpu}")}, node="n4", bits=bits)
    cli(store, "fleet", "check")
    rows = tab.open(addresses.node("n4")).locator("#devices tbody tr").all_inner_texts()
    assert [(*row.split()[:2], row.split()[-1]) for row in rows] == [
        ("cuda:0", "match", "GPU-0"),
        ("cuda:1", "corrupt", "GPU-1"),
    ]


def test_a_drift_awaits_a_decision_until_the_pages_command_accepts_it(store, tab, monkeypatch):
    night(store, "xxx")
    night(store, "zzz", torch="2")
    page = tab.open(addresses.baselines())
    assert (page.inner_text("#drifts h3"), "torch: 1 -> 2" in page.inner_text("#drifts")) == (
        "drift job on 3 nodes",
        True,
    )
    monkeypatch.setenv("LOGNAME", "ann")
    paste(store, page, "#drifts pre")
    assert "No drift awaits" in tab.open(page.url).inner_text("header")
    moves = [text.split("\t") for text in page.locator(".moves tbody tr").all_inner_texts()]
    assert [(move[0], move[2], move[4].strip()) for move in moves] == [
        ("2. promote", "ann", "why it is accepted"),
        ("1. create", "trainprint", "3 of 3 nodes agree"),
    ]
    assert "A, torch 2" in page.inner_text(".workload")
    max(Path(store.location).glob("baselines/*/*.parquet")).unlink()
    assert "a baseline was lost" in tab.open(page.url).inner_text(".warning")


@pytest.mark.parametrize("node", [HOSTILE_NODE + "/../b?c=d#e%41&é`id`" + "x" * 150, ".."], ids=["markup", "dots"])
def test_a_name_stays_text_on_every_page_and_in_its_command(store, tab, node):
    promote(store, add_run(store, name=HOSTILE, node=node, bits="x", device_model=HOSTILE, days_old=9), HOSTILE)
    device = {"device": Device("cuda:0", HOSTILE, "u")}
    run = add_changed(store, device, name=HOSTILE, node=node, bits="y", device_model=HOSTILE)
    cli(store, "fleet", "check")
    page = tab.open(addresses.fleet(search=node, workload=HOSTILE))
    assert [row[0] for row in listed(page)] == [node]
    assert tab.follow("#drain a").inner_text(".subject") == node
    assert shlex.split(page.inner_text("#faults pre"))[3] == node
    assert tab.follow("#faults a").inner_text(".subject") == f"{HOSTILE} on {node}, cuda:0"
    paste(store, tab.follow("#now a"), "#faults pre")
    assert HOSTILE in tab.open(addresses.baselines()).inner_text(".moves")
    assert node in tab.open(addresses.judgement(store.ids("fleets")[0])).inner_text(".next")
    assert tab.open(addresses.run(run.run)).inner_text("h1") == "CORRUPT"


def test_a_long_list_has_pages(store, tab):
    model = add_run(store, bits="x", node="n0")
    for number in range(1, 120):
        store.add_run(replace(model, run=dated_id(0), node=f"n{number}"))
    cli(store, "fleet", "check")
    assert len(listed(tab.open(addresses.fleet(workload="job")))) == 100
    assert [row[0] for row in listed(tab.follow("a >> text=Next"))] == [f"n{number}" for number in range(100, 120)]


def test_a_wrong_address_says_what_is_wrong(site, store):
    night(store, "xxx")
    for address, words in {
        "nodes/n11": "Did you mean &#39;n1&#39;",
        f"runs/{dated_id(0)}": "may have been pruned",
        f"verdicts/{store.ids('fleets')[0]}?node=n9": "has no verdict",
        "runs/%2E%2E": "is not the id",
        "?max_age=soon": "is not a time",
        "<b>": "no such page",
    }.items():
        response = get(site, f"/trainprint/{address}")
        assert (response.status_code, words in response.text) == (404, True), address
    assert "NO VERDICT" in get(site, addresses.run(add_run(store).run)).text.upper()


def test_damage_is_never_shown_as_a_sound_fleet(site, store, tab):
    night(store, "xxx")
    assert tab.open(addresses.fleet()).inner_text("h1") == "SOUND"
    damaged = add_run(store, node="n1", bits="y").run
    flip(store.full_path(f"runs/{damaged}.parquet"))
    cli(store, "fleet", "check")
    page = tab.open(addresses.fleet())
    assert (page.inner_text("h1"), damaged in page.inner_text(".warning")) == ("UNKNOWN", True)
    assert get(site, addresses.run(damaged)).status_code == 503
    for path in (*Path(store.location).glob("states/*/*"), max(Path(store.location).glob("fleets/*.parquet"))):
        flip(path)
    assert {state for _, state, _ in listed(tab.open(page.url))} == {"unknown"}
    assert tab.open(addresses.node("n1")).inner_text("h1") == "UNKNOWN"


def test_a_store_of_the_first_release_has_every_page(site, store, tab):
    shutil.copytree(Path(__file__).parents[1] / "store" / "format_1", store.location)
    assert listed(tab.open(addresses.fleet(max_age="500w")))
    seen, waiting = set(), [addresses.fleet()]
    while waiting:
        seen.add(address := waiting.pop())
        assert get(site, address).status_code == 200, address
        links = tab.open(address).eval_on_selector_all("main a", "all => all.map(each => each.getAttribute('href'))")
        waiting = list({*waiting, *links, addresses.baselines()} - seen)
    assert {address.split("/")[2] for address in seen} >= {"nodes", "verdicts", "runs", "baselines"}
