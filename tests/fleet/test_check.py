"""`fleet check` and `fleet clear`, on stored runs."""

import socket
from xml.etree import ElementTree

import pytest

from tests.store.making import add_changed, add_run, cli, flip, paths_in, verdict_on
from trainprint.core.workload_spec import WorkloadSpec
from trainprint.store.baselines import all_baselines, promote
from trainprint.store.check_index import checks_on
from trainprint.store.fleets import fleet_ids, read_fleet
from trainprint.store.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def add_fleet(store, bits, **options):
    """Node n1 has the first bits, and so on."""
    return [add_run(store, node=f"n{number}", bits=each, **options) for number, each in enumerate(bits, 1)]


def with_baseline(store, bits="x"):
    promote(store, add_run(store, node="n1", bits=bits, days_old=30), "trusted")


def check(store, *words):
    return cli(store, "fleet", "check", "--json", *words).json


def verdicts(document):
    return " ".join(row["verdict"] for row in sorted(document["nodes"], key=lambda row: row["node"]))


@pytest.mark.parametrize(
    ("has_baseline", "bits", "expected", "code", "words"),
    [
        (False, "xxx", "baselined baselined baselined", 0, ""),
        (False, "xyx", "baselined corrupt baselined", 1, "step 1, activation 'fc'"),
        (False, "x", "inconclusive", 3, "a vote takes 3"),
        (False, "xx", "inconclusive inconclusive", 3, "a vote takes 3"),
        (False, "xy", "inconclusive inconclusive", 3, "none has a majority"),
        (False, "xxyy", "inconclusive inconclusive inconclusive inconclusive", 3, "none has a majority"),
        (False, "xyz", "nondeterministic nondeterministic nondeterministic", 1, "does not repeat"),
        (True, "x", "match", 0, ""),
        (True, "xy", "match corrupt", 1, "step 1"),
        (True, "xyz", "match corrupt corrupt", 1, "step 1"),
        (True, "wyz", "nondeterministic nondeterministic nondeterministic", 1, "does not repeat"),
        (True, "xyy", "match inconclusive inconclusive", 3, "the baseline or an unrecorded change"),
        (True, "yyyz", "inconclusive inconclusive inconclusive corrupt", 1, "step 1"),
    ],
)
def test_the_vote(store, has_baseline, bits, expected, code, words):
    if has_baseline:
        with_baseline(store)
    add_fleet(store, bits)
    document = check(store)
    assert (verdicts(document), document["exit_code"]) == (expected, code)
    assert words in document["reason"]
    assert document["drain"] == [f"n{n}" for n, verdict in enumerate(expected.split(), 1) if verdict == "corrupt"]
    assert len(all_baselines(store)[0]) == (has_baseline or "baselined" in expected)
    assert [row.to_json() for row in read_fleet(store, fleet_ids(store)[0])] == document["nodes"]


def test_a_node_never_passes_by_its_own_baseline(store):
    assert verdict_on(store, add_run(store, node="n1")).verdict == "baselined"
    add_run(store, node="n1")
    (row,) = check(store)["nodes"]
    assert (row["verdict"], "No other node" in row["notes"][0]) == ("inconclusive", True)
    add_run(store, node="n2", bits=1)
    assert verdicts(check(store)) == "inconclusive inconclusive"
    add_run(store, node="n3")
    assert verdicts(check(store)) == "match corrupt match"
    assert not all_baselines(store)[0][0].provisional


def test_an_upgrade_is_one_drift_until_it_is_promoted(store):
    add_fleet(store, "xxxx")
    assert check(store, "baseline.missing=fail")["verdict"] == "inconclusive"
    assert check(store)["verdict"] == "baselined"
    upgraded = add_fleet(store, "yyyy", torch="2")
    for _ in range(2):
        document = check(store)
        assert (verdicts(document), document["drain"]) == ("drift drift drift drift", [])
    assert document["nodes"][0]["changes"] == {"torch": ["1", "2"]}
    shown = cli(store, "fleet", "check").out
    assert (shown.count("Changed: torch: 1 -> 2"), "n[1-4]" in shown, "activation 'fc'" in shown) == (1, True, True)
    assert check(store, "check.allow_drift=true")["exit_code"] == 0
    missed = check(store, "check.allow_drift=true", "--nodes", "n9")
    assert (missed["verdict"], missed["exit_code"]) == ("inconclusive", 3)
    promote(store, upgraded[0], "upgrade")
    assert verdicts(check(store)) == "match match match match"
    add_fleet(store, "yyyz", torch="3")
    assert verdicts(check(store)) == "match match match corrupt"
    assert len(all_baselines(store)[0]) == 3


@pytest.mark.parametrize("ending", ["promoted", "undone"])
def test_an_unrecorded_change_drains_nobody_however_it_ends(store, ending):
    with_baseline(store)
    add_fleet(store, "xxxx")
    changed = add_fleet(store, "yyy")
    assert check(store)["verdict"] == "inconclusive"
    if ending == "promoted":
        promote(store, changed[0], "meant")
        assert verdicts(check(store)) == "match match match inconclusive"
    else:
        add_fleet(store, "xxx")
        assert verdicts(check(store)) == "match match match match"


def test_corrupt_stands_through_clean_runs_age_and_prune_until_cleared(store):
    with_baseline(store)
    bad = add_run(store, node="n2", bits="y", days_old=5)
    add_run(store, node="n2", bits="x", days_old=5, rerun_of=bad.run)
    add_run(store, node="n2", bits="x", days_old=4)
    assert check(store, "fleet.max_age=7d")["nodes"][0]["recurrence"] == "transient"
    add_fleet(store, "xxx")
    assert verdicts(check(store)) == "match corrupt match"
    assert cli(store, "prune", "--older-than", "0s").code == 0
    assert len(fleet_ids(store)) == 1 and bad.run in store.ids("runs")
    add_fleet(store, "xxx")
    assert [(row["run"], row["recurrence"]) for row in check(store)["nodes"][:1]] == [(bad.run, "transient")]

    assert cli(store, "fleet", "clear", "n2,n9", "--reason", "typo").code == 2
    assert cli(store, "fleet", "clear", "n2", "--reason", " ").code == 2
    assert cli(store, "fleet", "clear", "n2", "--reason", "new GPU", "--json").json["cleared"][0]["runs"] == [bad.run]
    assert verdicts(check(store, "--nodes", "n[1-3]")) == "match inconclusive match"
    add_run(store, node="n2", bits="x")
    assert verdicts(check(store)) == "match match match"
    assert [row.verdict for row in checks_on(store, "n2", [])][-3:] == ["corrupt", "inconclusive", "match"]
    cli(store, "prune", "--older-than", "0s")
    assert bad.run not in store.ids("runs") and not fleet_ids(store)


def test_a_corrupt_check_of_one_run_stands_too(store):
    with_baseline(store)
    store.add_check(verdict_on(store, add_run(store, node="n1", bits="y", days_old=9)))
    add_fleet(store, "xxx")
    assert verdicts(check(store)) == "corrupt match match"


def test_silent_stale_and_crashed_nodes_are_named(store):
    assert check(store)["exit_code"] == 3
    store = Store(f"{store.location}-2")
    with_baseline(store)
    add_fleet(store, "xxx")
    add_changed(store, {"status": "crashed", "error": "killed", "fingerprint": None, "ranks": []}, node="n3")
    add_run(store, node="n4", bits="x", days_old=2)
    add_run(store, node="n5", bits="x", days_old=-2)
    add_run(store, node="n6", bits="x", dry=True)
    add_run(store, node="n7", bits="x", steps=2)
    add_run(store, node="n8", bits="x", name="other")
    reasons = {
        row["node"]: row["reason"] for row in check(store, "--nodes", "n[1-9]")["nodes"] if row["exit_code"] == 3
    }
    expected = {
        "n3": "killed",
        "n4": "stale",
        "n5": "future",
        "n6": "not reported",
        "n7": "ends at step",
        "n8": "",
        "n9": "not reported",
    }
    assert reasons.keys() == expected.keys()
    assert all(words in reasons[node] for node, words in expected.items()), reasons
    assert "n1" in [row["node"] for row in check(store, "fleet.max_age=0.001s")["nodes"] if "stale" in row["reason"]]


def test_a_crash_after_a_wrong_bit_is_corrupt_and_trials_are_no_evidence(store):
    add_fleet(store, "xxx")
    add_changed(store, {"status": "crashed"}, node="n4", bits="y", steps=2)
    for bits in "pq":
        add_changed(store, {"workload": WorkloadSpec(script="job", determinism="off")}, node="n1", bits=bits)
    assert verdicts(check(store)) == "baselined baselined baselined corrupt"


@pytest.mark.parametrize("victim", ["run", "trace", "baseline", "judgement"])
def test_damage_is_named_and_blames_no_node(store, victim):
    with_baseline(store)
    runs = add_fleet(store, "xxx")
    check(store)
    odd = add_run(store, node="n4", bits="x" if victim == "judgement" else "y")
    path = {
        "run": f"runs/{odd.run}.parquet",
        "trace": f"traces/{odd.ranks[0].trace}.parquet",
        "baseline": f"traces/{runs[0].ranks[0].trace}.parquet",
        "judgement": f"fleets/{fleet_ids(store)[0]}.parquet",
    }[victim]
    flip(store.full_path(path))
    document = check(store)
    assert (document["exit_code"], document["drain"], path in document["reason"]) == (3, [], True)


def test_slow_is_against_peers_and_a_quick_rerun_lifts_it(store):
    times = {"n1": [10, 10.2, 9.9], "n2": [10.1, 90, 10], "n3": [9.8, 10, 10], "n4": [14, 14, 14.2], "n5": [10, 10, 10]}
    runs = {node: add_changed(store, {"step_times_ms": [50, *own, *own]}, node=node) for node, own in times.items()}
    assert check(store)["drain"] == ["n4"]
    assert check(store, "check.max_slowdown=0.5")["drain"] == []
    add_changed(store, {"step_times_ms": [50, 10, 10]}, node="n4", rerun_of=runs["n4"].run)
    assert check(store)["verdict"] == "match"


def test_the_outputs_agree_and_keep_names_as_text(store, tmp_path):
    add_fleet(store, "xxx")
    odd = 'a"<b>\\&(red)'
    add_run(store, node=odd, bits="y")
    files = ["--junit", tmp_path / "junit.xml", "--prometheus", tmp_path / "fleet.prom"]
    done = cli(store, "fleet", "check", *files, "--drain", "-", "--nodes", "n[1-4]")
    assert (done.code, done.out) == (1, f"{odd}\n")
    cases = ElementTree.parse(tmp_path / "junit.xml").getroot().iter("testcase")
    outcomes = {case.get("name"): [child.tag for child in case] for case in cases}
    assert outcomes == {odd: ["failure"], "n1": [], "n2": [], "n3": [], "n4": ["error"]}
    samples = (tmp_path / "fleet.prom").read_text().splitlines()
    assert r'trainprint_node_drain{node="a\"<b>\\&(red)"} 1.0' in samples
    assert {'trainprint_fleet_nodes{verdict="baselined"} 3.0', "trainprint_fleet_exit_code 1.0"} <= set(samples)
    assert odd in cli(store, "fleet", "check").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fleet", "check", "fleet.max_aeg=1h"], "Did you mean 'fleet.max_age'"),
        (["fleet", "check", "fleet.max_age=soon"], "such as 90s"),
        (["fleet", "check", "steps=3"], "cannot change stored runs"),
        (["fleet", "check", "--junit", "/no/such/folder/x"], "cannot write"),
        (["fleet", "check", "--junit", "-", "--drain", "-"], "only one"),
        (["fleet", "run", "node=a"], "--nodes"),
        (["fleet", "run", "dry_run=true"], "dry_run"),
        (["fleet", "run", "duration=1m"], "duration"),
        (["fleet", "run", "--server", "http://me:pw@{unused}"], "must not hold a password"),
        (["worker", "node=a/b"], "cannot name a worker"),
        (["server", "--host", "0.0.0.0"], "needs an auth string"),
        (["server", "--database", "mysql://x"], "postgresql://"),
        (["server", "alert.webhook=ftp://x"], "http://"),
        (["schedule", "apply", "nightl"], "Did you mean 'nightly'"),
        (["schedule", "apply", "nightly", "schedule.timezone=Mars/Base"], "not a time zone"),
        (["schedule", "apply", "nightly", "schedule.interval=1s"], "10s or more"),
        (["schedule", "apply", "nightly", "stepz=3"], "Did you mean 'steps'"),
    ],
)
def test_mistakes_are_refused_before_any_work(store, monkeypatch, words, message):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it went on to listen"))
    monkeypatch.delenv("PREFECT_API_AUTH_STRING", raising=False)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        monkeypatch.setenv("PREFECT_API_URL", f"http://{address}/api")
        done = cli(store, *(word.format(unused=address) for word in words))
    assert (done.code, message in done.err, paths_in(store)) == (2, True, set()), done.err


def test_the_jobs_of_a_sweep_are_told_apart_in_junit_and_in_the_nodes_state(store):
    for precision, bits in (("bf16", "xxy"), ("fp32", "xxx")):
        workload = WorkloadSpec(model="job", precision=precision, determinism="strict")
        for number, each in enumerate(bits, 1):
            changes = {"workload": workload} | ({"status": "crashed", "fingerprint": None} if each == "y" else {})
            add_changed(store, changes, node=f"n{number}", bits=each)
    cases = ElementTree.fromstring(cli(store, "fleet", "check", "--junit", "-").out).iter("testcase")
    assert len({(case.get("classname"), case.get("name")) for case in cases}) == 6
    assert cli(store, "health", "--node", "n3").code == 3
