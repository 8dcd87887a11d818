"""SmolLM2 and GPT-2 from the hub, through the whole server, against transformers in float32."""

import json
from pathlib import Path

import pytest
import torch
from checkpoints import GPT2, SMOL, smol_folder
from model_oracle import largest_gap, load
from servers import Answer, failure_of, running
from transformers import AutoModelForCausalLM, AutoTokenizer

from ropeway.hub.download import model_folder
from ropeway.protos import inference_pb2 as api

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list, and explain it.",
    "A train covers 1,250 km in 9.5 hours. What is its average speed?",
    "Traduis en français : « the cable car climbs to the summit » 🚡",
    "List ten mountains.\n\nFor each, give:\n- its height\n- its country",
    "Summarise this log. " + "The cabin left the valley station, crossed the second pylon and stopped. " * 25,
]


@pytest.fixture(scope="module")
def server():
    with running("serve", "--device=cpu") as server:
        yield server


def test_the_default_model_answers_a_chat(server):
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}

    answer = server.generate(None, chat=chat, temperature=0)

    ids = server.stub.Tokenize(api.TokenizeRequest(chat=chat)).token_ids
    assert "Paris" in answer.text
    assert (answer.finish.reason, answer.finish.usage.prompt_tokens) == (api.FINISH_REASON_EOS, len(ids))
    assert server.generate(list(ids), temperature=0).tokens == answer.tokens
    assert (server.info().model, server.info().exact) == (SMOL, True)
    assert "France" not in server.log


@pytest.mark.timeout(1800)
def test_every_greedy_token_is_transformers_choice_or_within_a_hair_of_it(server, pytestconfig):
    path = pytestconfig.getoption("--prompts")
    prompts = [json.loads(line)["turns"][0] for line in Path(path).read_text().splitlines()] if path else PROMPTS
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    greedy = {"temperature": 0, "max_tokens": 64, "ignore_eos": True, "timeout": 1000}
    answers = [Answer(list(call)) for call in [server.start(None, chat={"messages": chat}, **greedy) for chat in chats]]

    tokenizer = AutoTokenizer.from_pretrained(smol_folder())
    oracle = AutoModelForCausalLM.from_pretrained(smol_folder(), dtype=torch.float32)
    gaps = []
    for chat, answer in zip(chats, answers, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + answer.tokens[:-1]]), logits_to_keep=64).logits[0]
        gaps += (logits.max(-1).values - logits[range(64), answer.tokens]).tolist()
        assert answer.text == tokenizer.decode(answer.tokens, skip_special_tokens=True)

    print(f"{gaps.count(0)} of {len(gaps)} tokens are transformers' own; the largest gap in logits is {max(gaps):.4f}")
    assert max(gaps) <= 0.05


def test_gpt2_continues_a_text_as_transformers_does_up_to_its_last_position():
    folder = model_folder(GPT2, text=True, weights=True)
    tokenizer, oracle = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompts = [PROMPTS[3], tokenizer.decode(tokenizer.encode(PROMPTS[-1] * 3)[:1000])]

    with running("serve", GPT2, "--device=cpu") as server:
        greedy = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, "top_logprobs": 1}
        answers = [server.generate(prompt, **greedy) for prompt in prompts]
        assert "room for 24" in failure_of(server.start(prompts[1], max_tokens=25)).details()

    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = oracle(torch.tensor([tokenizer.encode(prompt) + answer.tokens[:-1]]), logits_to_keep=24).logits[0]
        expected = logits.log_softmax(-1)
        assert [each.logprob for each in answer.logprobs] == pytest.approx(expected.max(-1).values.tolist(), abs=0.01)
        assert (expected.max(-1).values - expected[range(24), answer.tokens]).max() <= 0.01
        assert answer.text == tokenizer.decode(answer.tokens, skip_special_tokens=True)


def test_the_larger_smollm2_gives_transformers_log_probabilities():
    folder = model_folder("HuggingFaceTB/SmolLM2-360M-Instruct", text=True, weights=True)
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": PROMPTS[1]}])
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    assert largest_gap(load(folder).engine, oracle, prompt["input_ids"], steps=16) <= 0.05
