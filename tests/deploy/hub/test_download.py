"""From MODEL to a folder, against a hub on loopback."""

import errno
import json
import logging
import os
import signal
import subprocess
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import click
import numpy
import pytest
from checkpoints import edit_json
from click.testing import CliRunner
from hub import MODEL, Hub
from huggingface_hub import constants, file_download, hf_hub_download
from huggingface_hub.utils import _http
from safetensors.numpy import save
from servers import ROPEWAY, eventually

from ropeway.cli.commands import servers, worker
from ropeway.cli.main import main
from ropeway.cli.terminal import progress
from ropeway.hub.download import adapter_folder, model_folder
from ropeway.router.text.fingerprint import Fingerprints
from ropeway.router.text.model_folder import read_model_folder

SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
CONFIG = {"model_type": "llama", **dict.fromkeys(SIZES, 16)}
TEXT = {"config.json": json.dumps(CONFIG), "tokenizer.json": "tokens", "tokenizer_config.json": "{ }"}
WHOLE = TEXT | {"model.safetensors": "whole"}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})}
SHARDED = TEXT | INDEX | {"1.safetensors": "one", "2.safetensors": "two"}
ADAPTER = {"adapter_config.json": '{"base_model_name_or_path": "org/base"}', "adapter_model.safetensors": "small"}


on_hub = pytest.mark.parametrize("hub", ["hub"], indirect=True)


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path, monkeypatch):
    """`hub.waits` lists the library's pauses between tries, which take no time here."""
    with closing(Hub()) as hub:
        hub.is_mirror = request.param == "mirror"
        hub.waits = []
        template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": hub.waits.append}))
        yield hub


def found(model=MODEL, **options):
    folder = model_folder(str(model), text=True, weights=True, **options)
    return {path.name: path.read_text() for path in folder.iterdir()}


def failure(model=MODEL, **options):
    with pytest.raises(click.ClickException) as raised:
        found(model, **options)
    assert "\n" not in raised.value.message
    return raised.value.message


@pytest.mark.parametrize("has_tower", [True, False])
def test_a_processors_files_are_fetched_for_a_model_with_a_vision_tower(hub, has_tower):
    processor = dict.fromkeys(("preprocessor_config.json", "processor_config.json", "chat_template.json"), "{}")
    config = CONFIG | ({"vision_config": {}} if has_tower else {})
    hub.push(WHOLE | processor | {"config.json": json.dumps(config)})

    folder = model_folder(MODEL, text=True, weights=False)

    assert [(folder / name).exists() for name in processor] == [has_tower] * 3


@pytest.mark.parametrize(("files", "status"), [(WHOLE, 503), (SHARDED, 429), (WHOLE, None)])
def test_a_cached_model_starts_at_once_while_the_hub_is_down(hub, caplog, files, status):
    hub.push(files)
    assert found() == files
    hub.requests.clear()
    hub.refusal = lambda *_: (status, "")
    if status is None:
        hub.close()

    assert found() == files
    assert (hub.waits, hub.requests) == ([], ["config.json"] if status else [])
    assert "Using the cached copy" in caplog.text
    assert ("as if it had no" in caplog.text) == hub.is_mirror


def test_a_cached_model_starts_at_once_when_the_hub_fails_only_over_a_file_that_it_lacks(hub):
    hub.push(WHOLE)
    found()
    hub.refusal = lambda _, name: None if name in WHOLE else (503, "")

    assert (found(), hub.waits) == (WHOLE, [])


@pytest.mark.parametrize("name", ["tokenizer_config.json", "model.safetensors.index.json", "2.safetensors"])
def test_a_hub_in_trouble_never_passes_for_a_model_without_the_file(hub, name):
    hub.push(SHARDED)
    hub.refusal = lambda _, asked: (503, "") if asked == name else None

    for _ in range(2):
        assert f"{name} of {MODEL}: the hub answered 503" in failure()
    hub.refusal = lambda *_: None
    assert found() == SHARDED


def test_an_update_that_fails_leaves_the_cached_model_in_use_until_one_succeeds(hub):
    hub.push(WHOLE)
    found()
    hub.push(newer := WHOLE | {"model.safetensors": "newer"})

    hub.refusal = lambda method, name: (500, "") if (method, name) == ("GET", "model.safetensors") else None
    assert found() == found() == WHOLE
    hub.refusal = lambda *_: None
    assert found() == newer
    hub.refusal = lambda *_: (503, "")
    assert found() == newer


def test_a_cached_model_starts_at_once_when_the_hub_fails_during_an_update(hub):
    hub.push(WHOLE)
    found()
    hub.push(WHOLE | {"model.safetensors": "newer"})
    hub.refusal = lambda _, name: None if name == "config.json" else (503, "")

    assert (found(), hub.waits) == (WHOLE, [])


@pytest.mark.parametrize("text", [False, True])
def test_fetching_a_part_of_a_newer_commit_leaves_the_whole_older_one_in_use(hub, text):
    hub.push(WHOLE)
    found()
    hub.push(WHOLE | {"README.md": "news"})
    model_folder(MODEL, text=text, weights=not text)
    hub.refusal = lambda *_: (503, "")

    assert found() == WHOLE


@on_hub
def test_shards_come_at_once_and_no_file_that_the_listing_lacks_is_downloaded(hub):
    both = threading.Barrier(2, timeout=10)

    def meet(method, name):
        if method == "GET" and name.endswith(".safetensors"):
            both.wait()

    hub.push(SHARDED | {"onnx/model.safetensors": "It is not fetched."})
    hub.refusal = meet

    assert found() == SHARDED
    assert not both.broken
    assert set(hub.requests) == {*SHARDED, "model.safetensors"}  # Whether that exists decides a warning.


@on_hub
@pytest.mark.parametrize("status", [403, 404, 503])
def test_files_come_by_name_when_a_listing_is_refused(hub, status):
    hub.push(SHARDED)
    hub.refusal = lambda _, name: (status, "") if name == "the listing" else None

    assert found() == SHARDED


def test_a_download_leaves_no_thread_behind(hub):
    hub.push(SHARDED)
    before = set(threading.enumerate())

    found()

    eventually(lambda: set(threading.enumerate()) <= before, 5)


def test_a_file_that_exists_but_is_refused_does_not_pass_for_missing(hub):
    hub.push(WHOLE)
    hub.refusal = lambda method, name: (403, "") if (method, name) == ("GET", "tokenizer_config.json") else None

    assert "the hub answered 403" in failure()


@pytest.mark.parametrize(
    ("refusal", "reason"),
    [
        ((401, "RepoNotFound"), "no model of that name"),
        ((404, ""), "no model of that name"),
        ((403, "GatedRepo"), "is gated"),
        ((403, ""), "the hub answered 403"),
        ((503, ""), "the hub answered 503"),
    ],
)
def test_a_refused_download_says_why(hub, refusal, reason):
    hub.refusal = lambda *_: refusal

    assert reason in failure()


def test_no_network_is_not_taken_for_no_such_model(hub, monkeypatch):
    hub.close()
    assert "the hub cannot be reached" in failure()

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in failure()


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), RuntimeError("No space left on device (os error)")])
def test_a_full_disk_is_named_with_the_caches_place(hub, monkeypatch, error):
    def write(*_, **__):
        raise error

    hub.push(WHOLE)
    monkeypatch.setattr(file_download, "http_get", write)

    assert f"the disk that holds {constants.HF_HUB_CACHE} is full" in failure()


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (TEXT, "has no model.safetensors"),
        (TEXT | INDEX | {"1.safetensors": "one"}, "has no 2.safetensors"),
        (TEXT | {"model.safetensors.index.json": '{"weight_map": [1]}'}, "weight_map"),
        ({"config.json": TEXT["config.json"], "model.safetensors": "whole"}, "has no tokenizer.json"),
        ({"model.gguf": ""}, "has no config.json"),
    ],
)
def test_a_missing_or_malformed_file_is_named(hub, files, reason):
    hub.push(files)

    assert reason in failure()


@pytest.mark.parametrize("change", [{"model_type": "gemma2"}, {"hidden_act": "gelu"}], ids=str)
def test_an_unsupported_model_is_refused_on_its_config_alone(hub, change):
    hub.push(SHARDED | {"config.json": json.dumps(CONFIG | change)})

    assert next(iter(change)) in failure()
    assert set(hub.requests) - {"modules.json", "hf_quant_config.json"} == {"config.json"}


def test_modelopt_s_own_config_comes_with_a_model(hub):
    files = WHOLE | {"hf_quant_config.json": '{"quantization": {"quant_algo": "NVFP4"}}'}
    hub.push(files)

    assert found() == files


@pytest.mark.parametrize("sharded", [False, True])
def test_only_the_headers_are_fetched_to_tell_an_unsupported_format_from_a_stale_label(hub, sharded):
    config = {"config.json": json.dumps(CONFIG | {"quantization_config": {"quant_method": "bitsandbytes"}})}

    def push(dtype):
        floats, other = (save({"a.weight": numpy.zeros(1_000_000, each)}) for each in (numpy.float16, dtype))
        weights = INDEX | {"1.safetensors": floats, "2.safetensors": other} if sharded else {"model.safetensors": other}
        hub.push(TEXT | config | weights)
        return weights

    push(numpy.uint8)
    assert "bitsandbytes, which is not supported" in failure()
    assert hub.bytes_sent < 250_000

    weights = push(numpy.float16)
    folder = model_folder(MODEL, text=True, weights=True)
    assert all((folder / name).exists() for name in weights)


@pytest.mark.parametrize("cached", [False, True])
def test_a_models_id_and_its_folder_give_the_same_templates_and_tokens(hub, text_only, cached):
    edit_json(text_only / "added_tokens.json", **{"<x>": 258})
    (text_only / "additional_chat_templates").mkdir()
    for name in ("default", "tool_use"):
        (text_only / f"additional_chat_templates/{name}.jinja").write_text(name)
    hub.push({str(path.relative_to(text_only)): path.read_bytes() for path in text_only.rglob("*.j*")})
    for name in ("config.json", "tokenizer.json") if cached else ():
        hf_hub_download(MODEL, name)

    by_id, by_folder = (
        read_model_folder(model_folder(each, text=True, weights=False)) for each in (MODEL, str(text_only))
    )

    assert (by_id.chat_template, by_id.tool_template, by_id.vocab_size) == ("default", "tool_use", 259)
    assert Fingerprints(by_id).public("") == Fingerprints(by_folder).public("")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model.bin.index.json"])
def test_pickled_weights_are_named_with_how_to_convert_them(hub, tmp_path, name):
    hub.push(TEXT | {name: "{}"})
    for file, text in (TEXT | {name: "{}"}).items():
        (tmp_path / file).write_text(text)

    for message in failure(MODEL), failure(tmp_path):
        assert "pytorch_model.bin" in message
        assert "save_pretrained" in message


def test_a_folder_of_the_hubs_cache_is_named_with_what_to_give_instead(hub):
    hub.push(WHOLE)
    snapshot = model_folder(MODEL, text=True, weights=True)

    assert f"Give {MODEL}, or {snapshot}" in failure(snapshot.parents[1])


def test_an_index_whose_shards_are_gone_gives_way_to_the_whole_file(hub):
    hub.push(WHOLE | INDEX)

    assert found() == WHOLE | INDEX


def test_a_whole_file_beside_the_shards_is_not_downloaded_but_earns_a_warning(hub, caplog):
    hub.push(WHOLE | SHARDED)

    assert found() == SHARDED
    assert "transformers" in caplog.text


@pytest.mark.parametrize("files", [ADAPTER, ADAPTER | TEXT], ids=["alone", "with a config"])
def test_an_adapter_is_named_as_one_with_what_to_do(hub, tmp_path, files):
    hub.push(files)
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    for message in failure(MODEL), failure(tmp_path):
        assert "PEFT adapter for org/base" in message
        assert "--lora NAME=" in message


def test_an_adapter_comes_from_the_hub_and_then_from_the_cache(hub):
    hub.push(WHOLE)
    with pytest.raises(click.ClickException, match=r"has no adapter_config\.json"):
        adapter_folder(MODEL)
    hub.push(ADAPTER | {"README.md": "It is not fetched."})

    folder = adapter_folder(MODEL)
    hub.refusal = lambda *_: (503, "")

    assert {path.name: path.read_text() for path in folder.iterdir()} == ADAPTER
    assert adapter_folder(MODEL) == adapter_folder(str(folder / "adapter_config.json")) == folder


def test_an_adapters_tokenizer_and_templates_come_with_it_and_a_failure_leaves_none_out(hub):
    text = {"tokenizer.json": "tokens", "added_tokens.json": "{}", "additional_chat_templates/tool_use.jinja": "tools"}
    hub.push(ADAPTER | text)
    hub.refusal = lambda _, name: (503, "") if name.endswith("tool_use.jinja") else None
    with pytest.raises(click.ClickException, match="cannot download additional_chat_templates"):
        adapter_folder(MODEL)

    hub.refusal = lambda *_: None
    folder = adapter_folder(MODEL)

    assert {name: (folder / name).read_text() for name in ADAPTER | text} == ADAPTER | text
    (folder / "tokenizer.json").unlink()  # Another program may have cached only the weights.
    assert (adapter_folder(MODEL) / "tokenizer.json").read_text() == "tokens"


def test_a_revision_is_a_branch_or_a_commit_and_is_cached_apart(hub, tmp_path):
    commit = hub.push(SHARDED, "V1")
    hub.push(WHOLE)

    assert "has no revision v2" in failure(revision="v2")
    assert "is a folder" in failure(tmp_path, revision="V1")
    assert (found(revision="V1"), found()) == (SHARDED, WHOLE)
    hub.refusal = lambda *_: (503, "")
    assert (found(revision="V1"), found(revision=commit), found()) == (SHARDED, SHARDED, WHOLE)


@on_hub
@pytest.mark.parametrize("command", ["serve", "router", "worker"])
def test_each_server_takes_a_revision(hub, monkeypatch, tmp_path, command):
    hub.push(WHOLE)
    workers = [f"--worker-address=ipc://{tmp_path}/worker"] if command == "router" else []
    for module, name in (servers, "log_to_stderr"), (worker, "log_to_stderr"), (worker, "drain_on_signal"):
        monkeypatch.setattr(module, name, lambda *_: None)  # Each would change this whole process.

    result = CliRunner().invoke(main, [command, MODEL, "--revision=Absent", *workers])

    assert (result.exit_code, result.stderr) == (1, f"Error: {MODEL} has no revision Absent\n")


def test_a_long_wait_is_logged_from_time_to_time_when_nobody_watches(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "ropeway.progress")

    with progress.downloading("weights") as tqdm:
        eventually(lambda: "Looking for weights" in caplog.text)
        with tqdm(total=900_000_000, initial=300_000_000, unit="B"):
            eventually(lambda: caplog.text.count("Downloading weights: 300 of 900 MB") > 1)
    with progress.waiting("Loading"):
        eventually(lambda: "Loading" in caplog.text)


def environment_for(hub, tmp_path):
    variables = {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | variables


@on_hub
def test_ctrl_c_does_not_wait_for_a_download(hub, tmp_path, stack):
    begun, released = threading.Event(), threading.Event()
    stack.callback(released.set)

    def stall(method, name):
        if (method, name) == ("GET", "model.safetensors"):
            begun.set()
            released.wait()

    hub.push(WHOLE)
    hub.refusal = stall
    command = [*ROPEWAY, "generate", "hi", "--serve", f"--model={MODEL}"]
    process = subprocess.Popen(command, env=environment_for(hub, tmp_path))
    stack.callback(process.kill)
    assert begun.wait(60)

    process.send_signal(signal.SIGINT)

    assert process.wait(5) == 130


def test_a_first_run_tells_a_pipe_what_it_downloads(hub, tmp_path):
    hub.push(TEXT | {"tokenizer.json": "x" * 2_000_000})

    command = [*ROPEWAY, "generate", "hi", "--serve", f"--model={MODEL}"]
    done = subprocess.run(command, env=environment_for(hub, tmp_path), capture_output=True, text=True)

    assert "Downloading tokenizer.json: 0 of 2 MB" in done.stderr
    assert done.stdout == ""
    assert done.stderr.endswith(f"Error: {MODEL} has no model.safetensors\n")


MODULES = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Dense", "2_Dense"), ("Normalize", "3_Normalize")]
PIPELINE = {
    "config.json": json.dumps(CONFIG | {"model_type": "bert"}),
    "modules.json": json.dumps([{"type": f"sentence_transformers.models.{k}", "path": path} for k, path in MODULES]),
    "config_sentence_transformers.json": '{"prompts": {}}',
    "sentence_bert_config.json": '{"max_seq_length": 8}',
    "tokenizer_config.json": "{ }",
    "1_Pooling/config.json": '{"pooling_mode": "cls"}',
    "2_Dense/config.json": '{"in_features": 16, "out_features": 4}',
}
MODULE_WEIGHTS = {"model.safetensors": "whole", "2_Dense/model.safetensors": "dense"}
COPIES = {"onnx/model.onnx": "onnx", "openvino/openvino_model.bin": "openvino", "2_Dense/pytorch_model.bin": "pickle"}
EMBEDDER = PIPELINE | MODULE_WEIGHTS | COPIES | {"tokenizer.json": "tokens"}


def fetched(**needs):
    folder = model_folder(MODEL, **needs)
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("text", "more"), [(True, ["tokenizer.json"]), (False, MODULE_WEIGHTS)])
def test_an_embedding_model_comes_with_its_modules_and_no_other_copy(hub, text, more):
    hub.push(EMBEDDER)

    assert fetched(text=text, weights=not text) == {*PIPELINE, *more}
    hub.refusal = lambda *_: (503, "")
    assert fetched(text=text, weights=not text) == {*PIPELINE, *more}


def test_the_modules_are_added_to_a_copy_that_transformers_cached(hub):
    hub.push(EMBEDDER)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        hf_hub_download(MODEL, name)
    answer = hub.refusal
    hub.refusal = lambda *_: (503, "")
    assert "lacks modules.json" in failure()  # Without it, the model would take the mean and not the first token.

    hub.refusal = answer
    assert fetched(text=True, weights=True) == EMBEDDER.keys() - COPIES


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"modules.json": PIPELINE["modules.json"].replace("Dense", "CNN")}, "CNN"),
        ({"config.json": json.dumps(CONFIG | {"model_type": "bert", "position_embedding_type": "alibi"})}, "alibi"),
        ({"2_Dense/model.safetensors": None}, "no 2_Dense/model.safetensors"),
    ],
)
def test_an_embedding_model_is_refused_before_its_weights_are_fetched(hub, changes, named):
    hub.push({name: body for name, body in (EMBEDDER | changes).items() if body})

    assert named in failure()
    assert "model.safetensors" not in hub.requests
