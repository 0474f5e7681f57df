import json
import multiprocessing
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from trainprint import MetricCollector
from trainprint.core.errors import UsageError
from trainprint.metrics import collector as collector_module


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCHMARK_LOG", "benchmark")
    monkeypatch.setenv("AVG_LOG", "avg")
    monkeypatch.delenv("DATASET_NAME", raising=False)
    monkeypatch.delenv("MLU_ADAPTIVE_STRATEGY_COUNT", raising=False)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(collector_module, "time", clock)
    return clock


def records(path):
    with open(path) as file:
        return [json.loads(line, parse_constant=pytest.fail) for line in file]


def test_a_training_loop_with_steps_of_a_tenth_of_a_millisecond(monkeypatch, clock, tmp_path):
    monkeypatch.setenv("MLU_ADAPTIVE_STRATEGY_COUNT", "1")
    monkeypatch.setenv("DATASET_NAME", "CoLA")
    collector = MetricCollector(enable_only_benchmark=True, record_elapsed_time=True)
    collector.place()
    for seconds in (9, 0.00005, 0.00015):
        clock.now += seconds
        collector.record()
        clock.now += 5
        collector.place()
    collector.insert_metrics(net="bert", batch_size=32, cards=2, precision="fp32", DPF_mode="ddp", unlisted=1)
    collector.dump()
    collector.dump()
    record, _ = records("benchmark")
    assert next(iter(record)) == "date" and list(record)[-2:] == ["device", "dataset"]
    assert datetime.fromisoformat(record.pop("date")).tzinfo and record.pop("device")
    assert record == {
        "net": "bert",
        "batch_size": 32,
        "cards": 2,
        "precision": "fp32",
        "DPF_mode": "ddp",
        "batch_time_avg": pytest.approx(0.0001),
        "batch_time_var": pytest.approx(2.5e-9),
        "hardware_time_avg": None,
        "hardware_time_var": None,
        "throughput": pytest.approx(640_000),
        "dataset": "CoLA",
    }
    assert not (tmp_path / "avg").exists()
    assert "'unlisted': 1" in str(collector)


def test_elapsed_time_includes_the_wait_for_the_device(monkeypatch, clock):
    def stop(_):
        clock.now += 2
        return 1500.0

    monkeypatch.setattr(collector_module.DeviceTimer, "stop", stop)
    collector = MetricCollector(record_elapsed_time=True, record_hardware_time=True, device="cpu")
    collector.place()
    collector.record()
    metrics = collector.get_metrics()
    assert (metrics["batch_time_avg"], metrics["hardware_time_avg"], metrics["batch_time_p99_ms"]) == (2, 1.5, 2000)


@pytest.mark.parametrize("arguments", [{"enable": False}, {"enable_only_benchmark": True}])
def test_it_does_nothing_when_off(monkeypatch, tmp_path, arguments):
    monkeypatch.delenv("BENCHMARK_LOG")
    collector = MetricCollector(record_elapsed_time=True, **arguments)
    collector.place()
    collector.record()
    collector.insert_metrics(net="bert")
    collector.dump()
    assert collector.get_metrics() == {}
    assert not list(tmp_path.iterdir())


def test_no_samples_give_nulls_and_a_warning():
    collector = MetricCollector(record_elapsed_time=True, record_hardware_time=True)
    collector.record()
    collector.insert_metrics(batch_size=8, cards=1)
    with pytest.warns(RuntimeWarning, match="0 steps were recorded"):
        collector.dump()
    (record,) = records("benchmark")
    assert record["batch_time_avg"] is record["throughput"] is record["net"] is record["dataset"] is None


def test_numpy_values_tensors_and_nan_make_valid_json():
    collector = MetricCollector(enable_only_avglog=True)
    collector.insert_metrics(net=torch.float16)
    collector.insert_metrics(accuracy=[np.float32(0.5), torch.tensor(0.25), np.arange(2), np.longdouble(2), np.nan])
    collector.dump()
    (record,) = records("avg")
    assert (record["net"], record["accuracy"]) == ("torch.float16", [0.5, 0.25, [0, 1], 2, None])


def test_memory_profile_and_supplied_throughput_reach_the_record():
    collector = MetricCollector(profile_memory=True, device="cpu")
    collector.insert_metrics(throughput=7)
    collector.dump()
    (record,) = records("benchmark")
    assert record["peak_host_memory_bytes"] > 10 << 20
    assert (record["peak_device_memory_bytes"], record["throughput"]) == (None, 7)


def test_field_lists_come_from_a_file(monkeypatch, tmp_path):
    (tmp_path / "configs.json").write_text('{"AVG_LOG": ["f1"], "MY_LOG": ["net"]}', encoding="utf-8-sig")
    monkeypatch.setenv("MY_LOG", "logs/mine")
    collector = MetricCollector(fields="configs.json")
    collector.insert_metrics(f1=0.5, net="bert")
    collector.dump()
    assert list(records("avg")[0]) == ["date", "f1", "device", "dataset"]
    assert records("logs/mine")[0]["net"] == "bert"


def test_bad_input_names_its_cause(monkeypatch, tmp_path):
    for fields, cause in (({"AVG_LOG": "net"}, "lists of names"), ("absent.json", "absent.json")):
        with pytest.raises(UsageError, match=cause):
            MetricCollector(fields=fields)
    (tmp_path / "avg").mkdir()
    with pytest.raises(UsageError, match="AVG_LOG"):
        MetricCollector().dump()
    monkeypatch.setenv("MLU_ADAPTIVE_STRATEGY_COUNT", "ten")
    with pytest.raises(UsageError, match="MLU_ADAPTIVE_STRATEGY_COUNT"):
        MetricCollector()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ranks_that_append_at_once_leave_whole_lines():
    def rank(number):
        collector = MetricCollector(enable_only_avglog=True, device="cpu")
        collector.insert_metrics(net=str(number) * 20_000)
        for _ in range(25):
            collector.dump()

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(number,)) for number in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert sorted(record["net"] for record in records("avg")) == sorted([digit * 20_000 for digit in "0123"] * 25)
