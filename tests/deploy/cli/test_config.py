from dataclasses import replace

import click
import pytest
from click.testing import CliRunner

from ropeway.cli.commands import servers
from ropeway.cli.flags.settings import settings_from, to_arguments
from ropeway.cli.main import main
from ropeway.supervision.devices import spread
from ropeway.worker import host
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.process_group import settings_by_rank


@pytest.fixture
def parse(tmp_path):
    def parse(command, *arguments, toml=None):
        if toml is not None:
            (tmp_path / "ropeway.toml").write_bytes(toml.encode())
            arguments = [*arguments, "--config", str(tmp_path / "ropeway.toml")]
        return command.make_context(command.name, list(arguments)).params

    return parse


def test_a_flag_outranks_the_environment_which_outranks_the_file(parse, monkeypatch):
    monkeypatch.setenv("ROPEWAY_PORT", "2")
    monkeypatch.setenv("ROPEWAY_THREADS", "2")

    values = parse(servers.serve, "--port=1", toml="port = 3\nthreads = 3\nworkers = 3\nmodel = 'm'\nexact = true")

    assert [values[name] for name in ("port", "threads", "workers", "model", "exact")] == [1, 2, 3, ("m",), True]


@pytest.mark.parametrize("toml", ["max-num-seqs = 5", "MAX_NUM_SEQS = '5'", "\ufeff\r\n# note\r\nmax_num_seqs=5\r\n"])
def test_a_file_may_be_spelled_as_people_spell_it(parse, toml):
    assert parse(servers.serve, toml=toml)["max_num_seqs"] == 5


@pytest.mark.parametrize(("value", "expected"), [("'a:1'", ("a:1",)), ("['a:1', 'b:2']", ("a:1", "b:2"))])
def test_a_repeated_flag_takes_one_value_or_a_list(parse, value, expected):
    assert parse(servers.router, "m", toml=f"worker-address = {value}")["worker_address"] == expected


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("max-num-seq = 5", "'max-num-seq' is not a setting of serve; did you mean max-num-seqs"),
        ("[worker]\nthreads = 1", "'worker' is not a setting"),
        ("max-num-seqs = 1.5", "'1.5' is not a valid integer"),
        ("queue-timeout = nan", "nan"),
        ("port = [1]", "'port' takes a single value"),
        ("threads = 1\nThreads = 2", "'Threads' is set twice"),
        ("port: 5", "line 1"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(parse, toml, message):
    with pytest.raises(click.ClickException, match=message):
        parse(servers.serve, toml=toml)


def test_a_flag_that_turns_something_off_has_that_name_everywhere(parse, monkeypatch):
    def graphs(*arguments, **options):
        return settings_from(WorkerSettings, parse(main.commands["worker"], "m", *arguments, **options)).cuda_graphs

    assert [graphs(), graphs("--no-cuda-graphs"), graphs(toml="no-cuda-graphs = true")] == [True, False, False]
    monkeypatch.setenv("ROPEWAY_NO_CUDA_GRAPHS", "1")
    assert [graphs(), graphs("--cuda-graphs")] == [False, True]


def test_a_supervised_worker_gets_every_setting(parse):
    settings = WorkerSettings(device="cuda:1", threads=3, kv_cache_tokens=64, cpu_memory_utilization=0.125, exact=True)
    settings = replace(settings, lora=("A=x y", "b=-z="))

    assert settings_from(WorkerSettings, parse(main.commands["worker"], "m", *to_arguments(settings))) == settings


def test_workers_on_one_cpu_share_its_cores_and_memory():
    workers = spread(WorkerSettings(device="cpu"), workers=2)

    assert [(w.threads, w.cpu_memory_utilization) for w in workers] == [(max(1, host.cores() // 2), 0.25)] * 2


def test_each_worker_takes_as_many_gpus_as_it_has_ranks(monkeypatch):
    monkeypatch.setattr("ropeway.supervision.devices.gpu_bytes", lambda: [80 << 30] * 8)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)

    def devices(size, workers=None):
        workers = spread(WorkerSettings(tensor_parallel_size=size), workers)
        return [[int(rank.device.removeprefix("cuda:")) for rank in settings_by_rank(each)] for each in workers]

    assert devices(4) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert devices(3) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(click.ClickException, match="each needs 4 GPUs, and there are 8"):
        devices(4, workers=3)
    with pytest.raises(click.ClickException, match="is 16, but there are 8 GPUs"):
        devices(16)


def test_a_model_that_is_nowhere_gets_one_clear_line(tmp_path):
    result = CliRunner().invoke(main, ["serve", str(tmp_path / "missing")])

    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert "is not a folder" in result.output


@pytest.mark.parametrize(
    ("setting", "name", "value", "expected"),
    [
        ("prefix_cache", "prefix-cache", "false", False),
        ("prefix_cache", "prefix-cache", "true", True),
        ("cuda_graphs", "cuda-graphs", "0", False),
        ("exact", "no-exact", "false", True),
        ("exact", "no-exact", "true", False),
    ],
)
def test_a_switch_answers_to_both_its_names(parse, monkeypatch, setting, name, value, expected):
    def read(*arguments, **options):
        return getattr(settings_from(WorkerSettings, parse(servers.serve, *arguments, **options)), setting)

    flag = setting.replace("_", "-")
    assert read(toml=f"{name} = {value}") == expected
    monkeypatch.setenv("ROPEWAY_" + name.replace("-", "_").upper(), value)
    assert read() == expected
    assert read(toml=f"{flag} = {str(not expected).lower()}") == expected
    assert read(f"--no-{flag}" if expected else f"--{flag}") != expected


def test_a_switch_with_two_values_or_a_bad_one_is_refused(parse, monkeypatch):
    with pytest.raises(click.ClickException, match="'no-exact' is set twice"):
        parse(servers.serve, toml="exact = true\nno-exact = true")
    with pytest.raises(click.ClickException, match="'prefix-cache' is 'maybe', but takes true or false"):
        parse(servers.serve, toml="prefix-cache = 'maybe'")
    monkeypatch.setenv("ROPEWAY_PREFIX_CACHE", "true")
    monkeypatch.setenv("ROPEWAY_NO_PREFIX_CACHE", "true")
    with pytest.raises(click.ClickException, match="ROPEWAY_PREFIX_CACHE and ROPEWAY_NO_PREFIX_CACHE disagree"):
        parse(servers.serve)


def test_several_workers_take_the_gpus_from_the_named_one_on(monkeypatch):
    monkeypatch.setattr("ropeway.supervision.devices.gpu_bytes", lambda: [80 << 30] * 8)

    def devices(device, workers, size=1):
        return [each.device for each in spread(WorkerSettings(device=device, tensor_parallel_size=size), workers)]

    assert devices("cuda", 2) == ["cuda:0", "cuda:1"]
    assert devices("cuda:4", 2, size=2) == ["cuda:4", "cuda:6"]
    assert devices("cuda:5", None) == ["cuda:5"]
    with pytest.raises(click.ClickException, match="each needs a GPU, and there are 2 from cuda:6 on"):
        devices("cuda:6", 3)
