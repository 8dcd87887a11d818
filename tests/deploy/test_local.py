"""Private servers: of a script, of a notebook and of `ropeway batch --serve`."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from jupyter_client.manager import start_new_kernel
from servers import ROPEWAY, eventually

import ropeway.local

# The server is started by a thread that ends, and a fork of the script, which has all its descriptors, outlives it.
SCRIPT = """
import os, sys, time
from concurrent.futures import ThreadPoolExecutor
import ropeway.local

with ThreadPoolExecutor() as threads:
    client = threads.submit(ropeway.local.serve, sys.argv[1], kernel_check=False).result()
if not (fork := os.fork()):
    time.sleep(300)
    os._exit(0)
time.sleep(0.5)
print(fork, len(client.generate("hi", max_tokens=3, ignore_eos=True).token_ids), flush=True)
time.sleep(300)
"""


def all_ended(processes):
    def is_live(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_live, processes))


def test_a_killed_script_leaves_no_process_and_no_file(tiny, stack, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    environment = os.environ | {"TMPDIR": str(temporary), "ROPEWAY_API_KEYS": "/of/another/server"}
    script = subprocess.Popen([sys.executable, "-c", SCRIPT, tiny], stdout=subprocess.PIPE, env=environment)
    stack.enter_context(script)
    stack.callback(script.kill)
    fork, tokens = map(int, script.stdout.readline().split())
    stack.callback(psutil.Process(fork).kill)
    server = [each for each in psutil.Process(script.pid).children(recursive=True) if each.pid != fork]
    assert (tokens, len(server)) == (3, 2)

    script.kill()

    eventually(lambda: all_ended(server))
    assert list(temporary.glob("ropeway-*")) == []


def test_a_notebook_gets_a_bar_and_keeps_its_server_through_an_interrupt(tiny, stack, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel, notebook = start_new_kernel(startup_timeout=200)
    stack.callback(kernel.shutdown_kernel, now=True)
    stack.callback(notebook.stop_channels)

    def run(cell, on_output=lambda: None):
        shown = []

        def show(message):
            if message["msg_type"] == "stream":
                shown.append(message["content"]["text"])
                on_output()

        reply = notebook.execute_interactive(cell, output_hook=show, timeout=250)["content"]
        return reply.get("ename"), "".join(shown)

    error, log = run(f"import ropeway.local\nclient = ropeway.local.serve({str(tiny)!r}, log_level='info')")
    assert (error, "Ready on" in log) == (None, True)
    server = psutil.Process(kernel.provisioner.pid).children(recursive=True)

    interrupts = iter([kernel.interrupt_kernel])
    endless = "client.generate_many(['a'] * 100_000, max_tokens=50, concurrency=2)"
    assert run(endless, lambda: next(interrupts, lambda: None)())[0] == "KeyboardInterrupt"
    error, shown = run("client.generate_many(['a', 'b'], max_tokens=2)")
    assert (error, "2/2" in shown) == (None, True)

    assert not any(all_ended([each]) for each in server)
    assert run("with client:\n    pass")[0] is None
    assert (len(server), all_ended(server)) == (2, True)


def test_the_servers_own_error_is_raised(tiny, text_only):
    before = psutil.Process().children(recursive=True)

    with pytest.raises(ropeway.local.StartupError, match=r"No such option.*--max-seqs"):
        ropeway.local.serve(tiny, max_seqs=2)
    with pytest.raises(ropeway.local.StartupError, match=r"adapter_config\.json"):  # A worker finds it.
        ropeway.local.serve(tiny, lora={"broken": text_only}, kernel_check=False)

    assert psutil.Process().children(recursive=True) == before


def test_a_batch_starts_its_own_server_with_the_flags_that_follow(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "hi"}\n{"prompt": "this one is too long"}')
    command = [*ROPEWAY, "batch", "in.jsonl", "--out=out.jsonl", "--raw", "--max-tokens=2", f"--model={tiny}"]
    flags = ["--", "--max-input-tokens=8", "--no-kernel-check", "--served-model-name=ours"]

    done = subprocess.run([*command, "--serve", *flags], cwd=tmp_path, capture_output=True, text=True)

    assert (done.returncode, "Line 2 failed" in done.stderr) == (1, True)
    assert json.loads((tmp_path / "out.jsonl").read_text())["model"] == "ours"
    assert "--serve" in subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True).stderr
