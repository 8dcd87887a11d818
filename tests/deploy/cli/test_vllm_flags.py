"""A command line that was written for vLLM is told what to write instead."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from ropeway.cli.main import main

GUIDE = (Path(__file__).parents[3] / "docs/reference/from-vllm.md").read_text()
FLAG = r"(?<![\w-])--?[a-z][a-z-]+"
OURS = {name for option in main.commands["serve"].params for name in (*option.opts, *option.secondary_opts)}


def refusal(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code != 0
    return result.output


@pytest.mark.parametrize("command", ["serve", "router", "worker"])
@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--trust-remote-code", "runs no code from a model's folder"),
        ("--dtype=bfloat16", "Leave it out"),
        ("--max_model_len=4096", "--max-context-tokens"),
        ("-tp", "--tensor-parallel-size"),
        ("--model=m", "as the first argument"),
    ],
)
def test_a_flag_of_vllms_gets_its_own_advice_and_no_guess(command, flag, advice):
    message = refusal(command, "m", flag)

    assert advice in message
    assert "did you mean" not in message.lower()


def test_a_key_of_vllms_in_the_config_file_gets_the_same_advice(tmp_path):
    (tmp_path / "ropeway.toml").write_text("trust_remote_code = true")

    assert "runs no code from a model's folder" in refusal("serve", f"--config={tmp_path / 'ropeway.toml'}")


def test_a_misspelt_flag_still_gets_a_guess():
    assert "--max-num-seqs" in refusal("serve", "--max-num-seq=4")


def test_vllms_port_is_refused_before_any_download():
    assert "--http-port" in refusal("serve", "no/model", "--port=8000")


def test_every_flag_of_the_guide_gets_the_guides_answer():
    table = GUIDE.partition("## Flags")[2].partition("## Request fields")[0]
    rows = [line.split("|")[1:3] for line in table.splitlines() if line.startswith("| `-")]
    assert len(rows) > 20

    for theirs, answer in rows:
        named = set(re.findall(FLAG, answer))
        assert named <= OURS
        for flag in set(re.findall(FLAG, theirs)) - OURS:
            message = refusal("serve", flag)
            assert f"{flag} is a flag of vLLM's" in message
            advised = set(re.findall(FLAG, message.rpartition("vLLM's")[2]))
            assert advised <= named, flag
            assert advised or not named or "Leave it out" in message, flag
