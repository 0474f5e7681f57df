import pytest
import yaml

from tests.support import ROOT
from trainprint.core.errors import UsageError
from trainprint.flows.configure import configure, configure_sweep


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sed=2", "no setting 'sed'. Did you mean 'seed'?"),
        ("+sed=2", "no setting 'sed'. Did you mean 'seed'?"),
        ("data.trian=x", "Did you mean 'data.train'?"),
        ("hidden_size=8", "Did you mean 'workload.hidden_size'?"),
        ("worklod=lstm", "Did you mean 'workload'?"),
        ("workload=gpt2-smal", "Did you mean 'gpt2-small'? The known ones are: bert-base,"),
        ("precision=fp64", "The known ones are: bf16, fp16, fp32, fp8, tf32."),
        ("steps=0", "steps=0: input should be greater than or equal to 1"),
        ("steps=true", "steps=True"),
        ("steps=many", "steps='many'"),
        ("size=huge", "'tiny' or 'full'"),
        ("seed=1,2", "Add -m"),
        ("seed", "not KEY=VALUE"),
        ("seed=[", "cannot read the override"),
        ("fault.bit=3", "needs fault.step"),
        ("kinds=[weights]", "kinds"),
        ("data=null", "data"),
        ("~seed=null", "cannot be deleted"),
        ("workload.presets=3", "presets"),
        ("hydra.run.dir=x", "Hydra's own"),
        ("seed=${nothing}", "nothing"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UsageError) as raised:
        configure([override])
    assert message in str(raised.value)


@pytest.mark.parametrize("text", ["1e3", "gpu[01]", "007", "true", "a b=c, d", "${oc.env:HOME}", "it's", "x\\"])
def test_names_stay_text(text):
    assert configure([f"name={text}"]).name == text


def test_presets_fill_what_the_user_leaves():
    assert (configure([]).epochs, configure([]).steps) == (3, None)
    assert (configure(["steps=50"]).epochs, configure(["steps=1"]).warmup) == (None, 0)
    full = configure(["workload=gpt2-small", "size=full", "seed=0"])
    assert (full.workload.options["hidden_size"], full.batch_size, full.seed) == (768, 1, 0)
    assert configure(["determinism=off"], script=["x"]).threads is None


def test_a_baseline_is_required_in_ci(monkeypatch):
    assert configure([]).baseline.missing == "create"
    monkeypatch.setenv("CI", "true")
    assert configure([]).baseline.missing == "fail"
    assert configure(["baseline.missing=create"]).baseline.missing == "create"


def test_only_what_decides_the_bits_is_the_workload():
    plain = configure([]).identity()
    for override in ("node=x", "data.train=x", "fault.step=1", "check.allow_drift=true", "orchestrator=none"):
        assert configure([override]).identity() == plain
    for override in ("seed=1", "threads=2", "precision=bf16", "workload.dropout=0", "every=2", "action=infer"):
        assert configure([override]).identity() != plain


def test_a_sweep_is_the_product_of_its_lists():
    jobs = configure_sweep(["seed=range(2)", "steps=3", "precision=fp32,bf16"])
    assert [(job.seed, job.precision) for _, job in jobs] == [(0, "fp32"), (0, "bf16"), (1, "fp32"), (1, "bf16")]
    assert jobs[1][0] == ["seed=0", "precision=bf16"]
    with pytest.raises(UsageError, match="more than 10,000 jobs"):
        configure_sweep(["seed=range(1000000000)"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("encoder", "seed: 1", "name of a built-in file"),
        ("mine", "a: [", "line 1: not valid YAML"),
        ("mine", "hidden_size: 1", "no _target_"),
        ("mine", "".join(f"k{n}: &k{n} [{f'*k{n - 1},' * 9 if n else 1}]\n" for n in range(9)), "more than 100,000"),
    ],
)
def test_a_bad_file_in_the_config_dir_is_named(tmp_path, name, text, message):
    (tmp_path / "workload").mkdir()
    (tmp_path / "workload" / f"{name}.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        configure([f"workload={name}"], config_dir=tmp_path)


def test_cfg_prints_the_settings_and_runs_nothing(cli):
    result = cli.text("run", "seed=7", "--cfg", "job", "workload.dropout=0")
    printed = yaml.safe_load(result.out)
    assert (result.code, printed["seed"], printed["workload"]["dropout"]) == (0, 7, 0)
    assert not cli.store.exists()


def test_the_manual_names_every_setting():
    manual = (ROOT / "docs" / "settings.md").read_text()
    for name, value in yaml.safe_load((ROOT / "conf" / "config.yaml").read_text()).items():
        keys = [f"{name}.{key}" for key in value] if isinstance(value, dict) else [name]
        assert name == "defaults" or all(f"`{key}`" in manual for key in keys), name
