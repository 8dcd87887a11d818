"""Servers in the CPU image. `.ci/image` builds the image, and then names this file, which pytest does not collect."""

import json
import os
import re
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import pytest
from chart import instruction
from checkpoints import SMOL
from servers import running

# What lets this machine reach the hub. The hub's folders are left out, since the image has its own.
HUB_VARIABLES = ["HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
IMPORT_ALL = """
import importlib, pathlib, ropeway
[folder] = map(pathlib.Path, ropeway.__path__)
for path in folder.rglob("*.py"):
    name = ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__")
    runs_on_import = path.stem in ("__main__", "router_process")
    if not (runs_on_import or name.startswith("ropeway.kernels.cuda")):
        print(importlib.import_module(name).__name__)
"""


@pytest.fixture(scope="module")
def in_image():
    """The start of a command that runs a program in the image, as the image's user and with no capability."""
    container = subprocess.check_output(["buildah", "from", "--pull-never", "ropeway"], text=True).strip()
    options = [f"--env={name}={os.environ[name]}" for name in HUB_VARIABLES if name in os.environ]
    if certificates := ssl.get_default_verify_paths().cafile:
        options += [f"--volume={Path(certificates).resolve()}:/run/ca.crt:ro", "--env=SSL_CERT_FILE=/run/ca.crt"]
    return ["buildah", "run", "--cap-drop=ALL", *options, container, "--"]


@contextmanager
def serving(in_image, *flags):
    """Yields a server of the hub's model, and a function that asks it the question. SIGTERM must then end it well."""
    command = [*in_image, *json.loads(instruction("ENTRYPOINT"))]
    with running("serve", SMOL, "--kv-cache-tokens=2048", *flags, command=command) as server:
        processes = psutil.Process(server.process.pid).children(recursive=True)
        main = next(each for each in processes if each.name() == "ropeway")  # Those above it are buildah's.
        client = openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="none", max_retries=0)

        def ask(**fields):
            answer = client.chat.completions.create(model=SMOL, messages=QUESTION, temperature=0, **fields)
            return answer.choices[0].message.content

        try:
            yield server, main, ask
        finally:
            main.terminate()
        assert server.process.wait(60) == 0, server.log


def test_an_unprivileged_server_downloads_a_model_and_answers_with_its_template_and_a_grammar(in_image):
    schema = {"type": "object", "properties": {"big": {"type": "boolean"}}, "required": ["big"]}
    form = {"name": "city", "strict": True, "schema": schema | {"additionalProperties": False}}

    with serving(in_image) as (server, main, ask):
        for process in [main, *main.children()]:
            status = Path(f"/proc/{process.pid}/status").read_text()
            assert re.findall(r"^Cap(Inh|Prm|Eff|Amb):\s+0+$", status, re.M) == ["Inh", "Prm", "Eff", "Amb"]
        assert "Paris" in ask(max_tokens=20)
        constrained = json.loads(ask(max_tokens=40, response_format={"type": "json_schema", "json_schema": form}))
        assert constrained in ({"big": True}, {"big": False})
        assert "Paris" in server.generate("The capital of France is", temperature=0, max_tokens=10).text
        assert "WARNING" not in server.log

    owners = subprocess.check_output([*in_image, "find", "/cache", "-mindepth", "1", "-printf", r"%U\n"], text=True)
    assert set(owners.split()) == {"10001"}


def test_a_quantised_model_answers(in_image):
    with serving(in_image, "--quantize=int8") as (_, _, ask):
        assert "Paris" in ask(max_tokens=20)


def test_every_module_but_the_gpus_kernels_can_be_imported(in_image):
    assert "ropeway.worker.engine" in subprocess.check_output([*in_image, "python", "-c", IMPORT_ALL], text=True)


def test_the_image_has_nothing_that_only_a_gpu_needs(in_image):
    listed = json.loads(subprocess.check_output([*in_image, "pip", "list", "--format=json"]))
    names = [package["name"] for package in listed]

    assert "torch" in names
    assert [name for name in names if name.startswith(("triton", "nvidia", "cuda", "transformers"))] == []
    assert subprocess.check_output([*in_image, "find", "/usr/bin", "-name", "*gcc*"]) == b""
