"""Images through real routers and workers, from each kind of caller."""

import asyncio
import json
import subprocess
import threading
from contextlib import ExitStack
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import anthropic
import openai
import pytest
import torch
from huggingface_hub import hf_hub_download
from image_files import black_png, data_url, in_base64, noise, png, processed, processor_of, said, saved
from openai_calls import client_of
from PIL import Image, ImageDraw
from servers import ROPEWAY, eventually, failure_of, launched, running
from vision_checkpoints import IMAGE, VOCAB, save_vision_model

from ropeway.client import AsyncClient, Client, InvalidRequest

GREEDY = {"temperature": 0, "max_tokens": 8}
PHOTO = saved(noise(), "JPEG", orientation=6)
QUESTION = [said(PHOTO, "What?")]
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A router over two workers, and a host of images that it may fetch from."""
    folder = tmp_path_factory.mktemp("vl")
    model = save_vision_model(folder, "qwen3_5")
    (folder / "photo.jpg").write_bytes(PHOTO)
    with ExitStack() as stack:
        host = stack.enter_context(
            ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
        )
        threading.Thread(target=host.serve_forever, daemon=True).start()
        stack.callback(host.shutdown)
        flags = "--threads=1", "--kv-cache-tokens=8192", "--max-num-seqs=4", "--port=0", "--http-port=0"
        workers = {
            address: stack.enter_context(launched("worker", folder, "--listen", address, *flags))
            for address in (f"ipc://{folder}/{name}" for name in "ab")
        }
        options = [f"--worker-address={each}" for each in workers]
        options += [f"--allow-image-host=127.0.0.1:{host.server_port}", "--log-format=json"]
        router = stack.enter_context(running("router", folder, *options))
        eventually(lambda: router.info().ready_workers == 2, seconds=200)
        client = stack.enter_context(Client(router.address))
        url = f"http://127.0.0.1:{host.server_port}/photo.jpg"
        yield SimpleNamespace(folder=folder, model=model, workers=workers, router=router, client=client, url=url)


@pytest.fixture(scope="module")
def answer(fleet):
    return fleet.client.generate(QUESTION, top_logprobs=0, **GREEDY)


def command(fleet, *arguments, given=""):
    flags = "--target", fleet.router.address, "--temperature=0", "--max-tokens=8"
    return subprocess.run([*ROPEWAY, *map(str, arguments), *flags], input=given.encode(), capture_output=True)


def test_an_answer_about_a_photo_is_that_of_transformers(fleet, answer):
    processor = processor_of(fleet.folder)
    inputs = processed(processor, QUESTION)
    unspelled = list(range(len(processor.tokenizer), VOCAB))  # The server never samples an id that has no text.
    [prompt] = inputs["input_ids"].tolist()

    [expected] = fleet.model.generate(**inputs, do_sample=False, max_new_tokens=8, suppress_tokens=unspelled).tolist()

    assert [*fleet.client.tokenize(QUESTION), *answer.token_ids] == expected
    assert (answer.usage.prompt_tokens, answer.usage.image_tokens) == (len(prompt), prompt.count(IMAGE))
    record = eventually(lambda: [each for each in fleet.router.usage() if each["request_id"] == answer.request_id])[0]
    assert (record["images"], record["image_tokens"]) == (1, prompt.count(IMAGE))
    assert fleet.client.model_info().max_images == 256


def test_the_client_takes_bytes_a_path_a_pillow_image_or_an_address(fleet, answer):
    async def ask(image):
        content = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
        async with AsyncClient(fleet.router.address) as client:
            return await client.generate([{"role": "user", "content": content}], top_logprobs=0, **GREEDY)

    for image in PHOTO, fleet.folder / "photo.jpg", Image.open(BytesIO(PHOTO)), fleet.url:
        assert asyncio.run(ask(image)).logprobs == answer.logprobs


def test_each_dialect_gives_the_same_answer(fleet, answer):
    client = client_of(fleet.router)
    claude = anthropic.Anthropic(base_url=f"http://{fleet.router.http_address}", api_key="none")
    text = {"type": "text", "text": "What?"}
    in_data = {"type": "base64", "media_type": "image/jpeg", "data": in_base64(PHOTO)}

    for url, source in (data_url(PHOTO), in_data), (fleet.url, {"type": "url", "url": fleet.url}):
        content = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, text]
        chat = client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}], n=2, **GREEDY)
        assert [choice.message.content for choice in chat.choices] == [answer.text] * 2

        content = [{"type": "input_image", "image_url": url, "detail": "auto"}, text | {"type": "input_text"}]
        asked = {"model": "m", "input": [{"role": "user", "content": content}]}
        assert client.responses.create(**asked, temperature=0, max_output_tokens=8).output_text == answer.text

        asked = {"model": "m", "messages": [{"role": "user", "content": [{"type": "image", "source": source}, text]}]}
        assert claude.messages.create(**asked, max_tokens=8, extra_body=GREEDY).content[0].text == answer.text
        assert claude.messages.count_tokens(**asked).input_tokens == answer.usage.prompt_tokens


def test_a_tools_result_may_hold_an_image_in_each_dialect(fleet):
    client = client_of(fleet.router)
    claude = anthropic.Anthropic(base_url=f"http://{fleet.router.http_address}", api_key="none")
    question = {"role": "user", "content": "Look"}
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    history = [question, {"role": "assistant", "tool_calls": [call]}]
    expected = fleet.client.generate([*history, said("Here", PHOTO, role="tool", tool_call_id="1")], **GREEDY)
    assert expected.usage.image_tokens

    content = [{"type": "text", "text": "Here"}, {"type": "image_url", "image_url": {"url": data_url(PHOTO)}}]
    messages = [*history, {"role": "tool", "tool_call_id": "1", "content": content}]
    chat = client.chat.completions.create(model="m", messages=messages, **GREEDY)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (expected.text, expected.usage.prompt_tokens)

    output = [{"type": "input_text", "text": "Here"}, {"type": "input_image", "image_url": data_url(PHOTO)}]
    items = [question, {"type": "function_call", "call_id": "1", **call["function"]}]
    items.append({"type": "function_call_output", "call_id": "1", "output": output})
    assert (
        client.responses.create(model="m", input=items, temperature=0, max_output_tokens=8).output_text == expected.text
    )

    content[1] = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": in_base64(PHOTO)}}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]}
    message = claude.messages.create(model="m", messages=[question, use, result], max_tokens=8, extra_body=GREEDY)
    assert message.content[0].text == expected.text


def test_two_images_of_one_size_share_no_block_and_one_image_does(fleet):
    def ask(seed, question="What?", tenant="blocks"):
        messages = [said(png(64, 64, seed), "Look at it closely. " * 3), said(question)]
        return fleet.client.generate(messages, top_logprobs=0, tenant=tenant, **GREEDY)

    first, other = ask(1), ask(2)
    ids = fleet.client.tokenize([said(png(64, 64, 1), "Look at it closely. " * 3), said("What?")])
    forged = fleet.client.generate(ids, top_logprobs=0, tenant="blocks", **GREEDY)
    again = ask(1)

    for each in other, forged:
        assert each.usage.cached_prompt_tokens <= ids.index(IMAGE)
        assert each.logprobs != first.logprobs
    assert again.usage.cached_prompt_tokens > again.usage.image_tokens == 64
    assert again.logprobs == first.logprobs
    assert not ask(1, tenant="another").usage.cached_prompt_tokens


def test_a_body_larger_than_any_text_is_read_and_a_bad_image_is_refused_unlogged(fleet, answer):
    client = client_of(fleet.router)

    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
        return client.chat.completions.create(model="m", messages=[{"role": "user", "content": content}], **GREEDY)

    assert ask(data_url(PHOTO + bytes(9 << 20))).choices[0].message.content == answer.text
    large = [{"type": "image", "image": PHOTO + bytes(33 << 20)}, {"type": "text", "text": "What?"}]
    assert fleet.client.generate([{"role": "user", "content": large}], **GREEDY).text == answer.text
    with pytest.raises(openai.BadRequestError, match="over 8388608 bytes that are not base64"):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "," * (9 << 20)}])
    with pytest.raises(openai.BadRequestError, match=r"messages has an image \(number 1\) that is 12000 by 12000"):
        ask(data_url(black_png(12_000, 12_000)))
    url = f"http://{fleet.router.http_address}/private"
    with pytest.raises(InvalidRequest, match="--allow-image-host does not list"):
        fleet.client.tokenize([{"role": "user", "content": [{"type": "image", "image": url}]}])
    unknown = fleet.router.start(None, chat={"messages": [{"role": "user", "parts": [{}]}]})
    assert "neither a text nor an image" in failure_of(unknown).details()
    assert "Warning" not in fleet.router.log
    assert "private" not in fleet.router.log


def test_the_choices_of_a_request_hold_only_a_few_copies_of_its_files(fleet):
    content = [{"type": "image_url", "image_url": {"url": data_url(PHOTO + bytes(30 << 20))}}]
    asked = {"messages": [{"role": "user", "content": content}], "max_tokens": 3000, "extra_body": {"ignore_eos": True}}
    status = Path(f"/proc/{fleet.router.process.pid}/status")

    def peak_mib():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) >> 10

    before = peak_mib()
    with client_of(fleet.router).chat.completions.create(model="m", n=40, stream=True, **asked) as stream:
        next(stream)  # Nothing is sent until every choice is queued, or one has to wait.

    assert peak_mib() - before < 20 * 30
    eventually(lambda: not any(each.running for each in fleet.client.status().workers))
    assert "Traceback" not in fleet.router.log


def test_the_commands_send_images(fleet, answer, tmp_path):
    photo = tmp_path / "my photo.jpg"
    photo.write_bytes(PHOTO)
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(PHOTO)}}]}]}
    body["messages"][0]["content"].append({"type": "text", "text": "What?"})
    seen = len(fleet.router.usage())

    generated = command(fleet, "generate", "What?", "--image", photo)
    chatted = command(fleet, "chat", given=f"/image '{photo}'\nWhat?\nAnd?\n/image {tmp_path}/none.png\n")

    assert (generated.returncode, chatted.returncode) == (0, 1)
    assert chatted.stdout.startswith(generated.stdout)
    assert b"cannot read" in chatted.stderr
    # Cancelled choices of an earlier request over HTTP may be logged late.
    assert [each["images"] for each in fleet.router.usage()[seen:] if "Generate" in each["method"]] == [1, 1, 1]
    for name, row in ("own", body), ("openai", {"custom_id": "1", "url": "/v1/chat/completions", "body": body}):
        (tmp_path / name).write_text(json.dumps(row))
        done = command(fleet, "batch", tmp_path / name, "--out", tmp_path / f"{name}.out")
        assert done.returncode == 0, done.stderr
        result = json.loads((tmp_path / f"{name}.out").read_text())
        text = result["text"] if name == "own" else result["response"]["body"]["choices"][0]["message"]["content"]
        assert text == answer.text


def test_an_answer_about_images_is_the_same_when_resumed_or_when_its_worker_is_killed(fleet):
    messages = [said(png(40, 64), "and", png(seed=3), "?")]
    options = {"max_tokens": 1500, "ignore_eos": True, "seed": 1, "temperature": 1}
    whole = fleet.client.generate(messages, **options)
    chat = {"messages": [{"role": "user", "parts": [{"image": {"data": png(40, 64)}}, {"text": "and"}]}]}
    chat["messages"][0]["parts"] += [{"image": {"data": png(seed=3)}}, {"text": "?"}]

    resumed = fleet.router.generate(None, chat=chat, resume_token_ids=whole.token_ids[:1490], tenant="new", **options)
    with fleet.client.stream(messages, **options) as stream:
        next(iter(stream))
        [busy] = [each.address for each in fleet.client.status().workers if each.running]
        fleet.workers[busy].process.kill()
        moved = stream.result()

    assert resumed.tokens == list(whole.token_ids[1490:])
    assert (moved.token_ids, moved.timings.migrations) == (whole.token_ids, 1)


def test_smolvlm_says_what_transformers_says_about_a_drawing():
    from transformers import AutoModelForImageTextToText, AutoProcessor

    drawing = Image.new("RGB", (120, 90), "white")
    ImageDraw.Draw(drawing).ellipse((25, 10, 95, 80), fill="red")
    messages = [said(saved(drawing), "What colour is the circle?")]
    flags = "--max-image-tokens=64", "--kv-cache-tokens=1024", "--max-num-seqs=1", "--max-num-batched-tokens=128"

    with running("serve", SMOL_VLM, *flags) as server, Client(server.address) as client:
        answer = client.generate(messages, **GREEDY)
        again = client.generate([said(saved(drawing), "What shape is it?")], **GREEDY)

    folder = Path(hf_hub_download(SMOL_VLM, "config.json")).parent
    processor = AutoProcessor.from_pretrained(folder, backend="pil", size={"longest_edge": 512})
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = processed(processor, messages)
    [expected] = model.generate(**inputs, do_sample=False, max_new_tokens=8).tolist()
    assert list(answer.token_ids) == expected[answer.usage.prompt_tokens :]
    assert "red" in answer.text.lower()
    assert again.usage.cached_prompt_tokens >= again.usage.image_tokens == 64
