import asyncio
import json
import os
import sys

import pytest
from checkpoints import BOS, EOS, save_llama
from click.testing import CliRunner

from ropeway.loadtest.benchmarks.peers.agent import play, read_text, read_tokenizer
from ropeway.loadtest.benchmarks.peers.cells import CELLS, Rig, contenders_of, load_of
from ropeway.loadtest.benchmarks.peers.command import main
from ropeway.loadtest.drivers import Usage

# It takes `vllm serve`'s arguments, notes each start, and serves OpenAI's API with a real server.
PEER = """#!{python}
import argparse, os, signal, sys
from ropeway.loadtest.launch import started

parser = argparse.ArgumentParser()
for name in ("command", "model", "--host", "--port"):
    parser.add_argument(name)
given, _ = parser.parse_known_args()
with open(sys.argv[0] + ".starts", "a") as starts:
    print(os.getpid(), given.host, file=starts)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
command = [sys.executable, "-m", "ropeway.cli", given.command, given.model, "--device=cpu", "--threads=1", "--port=0"]
with started([*command, f"--host={{given.host}}", f"--http-port={{given.port}}", "--drain-timeout=0"], "Ready on"):
    print("Application startup complete.", flush=True)
    signal.pause()
"""


@pytest.fixture
def peer(tmp_path):
    program = tmp_path / "vllm"
    program.write_text(PEER.format(python=sys.executable))
    program.chmod(0o755)
    return program


def run(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--threads=1"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows], result.stderr


def test_the_agent_cell_reports_each_round_and_what_each_server_had_cached(tiny, peer):
    rows, progress = run("agent", "--model", tiny, "--vllm", peer, "--scale=0.1", "--rounds=2")

    assert [(row["Contender"], row["Speculates"]) for row in rows] == [("ropeway", "yes"), ("vLLM", "no")]
    assert all(60 < float(row["Prompt tokens cached"].rstrip("%")) < 95 for row in rows)
    turns = [line.partition(":")[0] for line in progress.splitlines()]
    assert turns == [f"agent, round {number}, {name}" for number in (1, 2) for name in ("ropeway", "vLLM")]


def test_a_peer_starts_once_on_loopback_for_cells_with_the_same_settings_and_is_stopped(tmp_path, peer):
    save_llama(tmp_path / "model", vocab_size=32_000)  # The load tester's prompts need a real vocabulary's ids.
    tokenizer = json.loads((tmp_path / "model/tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"<s>": BOS, "</s>": EOS} | {f"t{id}": id for id in range(EOS + 1, 32_000)}
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(tokenizer))

    rows, _ = run("long-1", "longest-1", "--model", tmp_path / "model", "--vllm", peer, "--scale=0.05", "--rounds=1")

    assert [(row["Speculates"], row["Prompt tokens cached"]) for row in rows] == [("no", "0.0%")] * 4
    ((pid, host),) = map(str.split, peer.with_suffix(".starts").read_text().splitlines())
    assert host == "127.0.0.1"
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def agent_scripts(tiny, rounds):
    return load_of("agent", Rig(model="", short=[], threads=1)).scripts(read_text(None), read_tokenizer(tiny), rounds)


def test_each_round_of_agent_has_the_stated_lengths_and_its_own_text_and_tenant(tiny):
    scripts, tokenizer = agent_scripts(str(tiny), rounds=3), read_tokenizer(str(tiny))

    turns = [turn for script in scripts for conversation in script.conversations for turn in conversation]
    assert len(set(turns)) == 3 * 8 * 5
    assert all(abs(len(tokenizer.encode(turn)) - 200) < 4 for turn in turns)
    assert all(abs(len(tokenizer.encode(script.system)) - 3000) < 4 for script in scripts)
    assert len({script.system[:40] for script in scripts}) == len({script.tenant for script in scripts}) == 3


def test_each_turn_holds_the_servers_own_earlier_answers(tiny):
    (script,) = agent_scripts(str(tiny), rounds=1)
    answers = {}

    class Numbering:
        async def generate(self, request, on_output):
            chat = tuple(message["content"] for message in request.messages)
            answers[chat] = f"Answer {len(answers)}"
            on_output(request.max_tokens, [], answers[chat])
            await asyncio.sleep(0)
            return Usage(1, 0, request.max_tokens)

    records = asyncio.run(play(Numbering(), script))

    assert [record.output_tokens for record in records] == [64] * 40
    assert {chat[0] for chat in answers} == {script.system}
    later = [chat for chat in answers if len(chat) > 2]
    assert len(later) == 8 * 4
    assert all(chat[-2] == answers[chat[:-2]] for chat in later)


def test_too_little_text_is_refused_before_any_server_starts(tiny, tmp_path, peer):
    (tmp_path / "text").write_text("Too short.")

    result = CliRunner().invoke(
        main, ["short-1", "agent", f"--model={tiny}", f"--text={tmp_path}/text", f"--vllm={peer}"]
    )

    assert "but the text has 10" in result.stderr
    assert not peer.with_suffix(".starts").exists()


def test_vllm_contends_wherever_the_weights_are_the_same_and_nobody_speculates_on_random_prompts(peer):
    rig = Rig(model="", short=[(8, 8)], threads=1, vllm=peer, llama_server=peer, gguf=peer)

    fields = {cell: list(contenders_of(cell, rig)) for cell in CELLS}

    without = {cell for cell, field in fields.items() if "vLLM" not in [contender.name for contender in field]}
    assert without == {"batching", "int8-1", "int8-16", "int4-1", "int4-8"}
    assert {cell for cell, field in fields.items() if any(each.speculates for each in field)} == {"agent"}
