"""SmolLM2, GPT-2 and OLMo from the hub, through the whole server, against transformers in float32."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from checkpoints import GPT2, SMOL, smol_folder
from servers import Answer, failure_of, running
from torch.nn import functional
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
GREEDY = {"temperature": 0, "ignore_eos": True, "top_logprobs": 20, "timeout": 1000}


def logprobs_of(oracle, prompt, answer, cache_dtype):
    """Return transformers' log-probabilities at each step of the answer, with keys and values rounded as given."""
    attend = functional.scaled_dot_product_attention

    def attend_rounded(queries, keys, values, **options):
        return attend(queries, keys.to(cache_dtype).float(), values.to(cache_dtype).float(), **options)

    with torch.no_grad(), patch.object(functional, "scaled_dot_product_attention", attend_rounded):
        logits = oracle(torch.tensor([prompt + answer.tokens[:-1]]), logits_to_keep=len(answer.tokens)).logits[0]
    return logits.log_softmax(-1)


def assert_differs_only_by_its_float16_cache(folder, prompts, answers):
    """A CPU rounds nothing but keys and values, so the bound is what the same rounding does to transformers.

    Our errors are another draw of that noise. Over hundreds of values its norm varies little, so twice that is a fault.
    A greedy token may be the oracle's second choice only where the noise could reverse the two.
    """
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    errors, noise, shortfalls = [], [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        exact, rounded = (logprobs_of(oracle, prompt, answer, dtype) for dtype in (torch.float32, torch.float16))
        ids = torch.tensor([[top.token_id for top in step.top] for step in answer.logprobs])
        ours = torch.tensor([[top.logprob for top in step.top] for step in answer.logprobs])
        errors.append(ours - exact.gather(1, ids))
        noise.append((rounded - exact).gather(1, ids))
        shortfalls.append(exact.amax(1) - exact[range(len(exact)), answer.tokens])
        assert [step.logprob for step in answer.logprobs] == ours[:, 0].tolist()
    errors, noise, shortfalls = map(torch.cat, (errors, noise, shortfalls))

    print(f"{(shortfalls == 0).sum()} of {len(shortfalls)} tokens are transformers' own")
    print(f"The largest gap in logits is {shortfalls.max():.4f}")
    assert errors.norm() <= 2 * noise.norm()
    assert shortfalls.max() <= noise.abs().max()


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
    calls = [server.start(None, chat={"messages": chat}, max_tokens=64, **GREEDY) for chat in chats]
    answers = [Answer(list(call)) for call in calls]

    tokenizer = AutoTokenizer.from_pretrained(smol_folder())
    ids = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    assert_differs_only_by_its_float16_cache(smol_folder(), ids, answers)
    for answer in answers:
        assert answer.text == tokenizer.decode(answer.tokens, skip_special_tokens=True)


def test_gpt2_continues_a_text_as_transformers_does_up_to_its_last_position():
    folder = model_folder(GPT2, text=True, weights=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [PROMPTS[3], tokenizer.decode(tokenizer.encode(PROMPTS[-1] * 3)[:1000])]

    with running("serve", GPT2, "--device=cpu") as server:
        answers = [server.generate(prompt, max_tokens=24, **GREEDY) for prompt in prompts]
        assert "room for 24" in failure_of(server.start(prompts[1], max_tokens=25)).details()

    assert_differs_only_by_its_float16_cache(folder, map(tokenizer.encode, prompts), answers)
    for answer in answers:
        assert answer.text == tokenizer.decode(answer.tokens, skip_special_tokens=True)


def test_the_larger_smollm2_gives_transformers_log_probabilities():
    folder = model_folder("HuggingFaceTB/SmolLM2-360M-Instruct", text=True, weights=True)
    chat = [{"role": "user", "content": PROMPTS[1]}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat)["input_ids"]

    with running("serve", folder, "--device=cpu") as server:
        answer = server.generate(prompt, max_tokens=16, **GREEDY)

    assert_differs_only_by_its_float16_cache(folder, [prompt], [answer])


@pytest.mark.timeout(1800)
def test_olmo_answers_a_chat_as_transformers_does(pytestconfig):
    if not pytestconfig.getoption("--large-models"):
        pytest.skip("it needs --large-models")
    folder = model_folder("allenai/OLMo-2-0425-1B-Instruct", text=True, weights=True)
    chat = [{"role": "user", "content": PROMPTS[0]}]
    tokenizer = AutoTokenizer.from_pretrained(folder)

    with running("serve", folder, "--device=cpu") as server:
        answer = server.generate(None, chat={"messages": chat}, max_tokens=24, **GREEDY)

    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert_differs_only_by_its_float16_cache(folder, [prompt], [answer])
    assert answer.text == tokenizer.decode(answer.tokens, skip_special_tokens=True)
