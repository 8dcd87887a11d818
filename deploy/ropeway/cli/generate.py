"""`ropeway generate`."""

import asyncio
import re
import sys
from typing import Any

import click

from ropeway.cli.download import model_folder
from ropeway.cli.flags import DEFAULT_MODEL
from ropeway.cli.servers import first_of, run_loop
from ropeway.router.settings import RouterSettings
from ropeway.telemetry.logs import log_to_stderr
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.worker.settings import WorkerSettings

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@click.command()
@click.argument("prompt")
@click.option("--target", metavar="HOST:PORT", default="127.0.0.1:50051", help="A running server.")
@click.option("--serve", is_flag=True, help="Start a private server for this one answer instead.")
@click.option("--model", default=DEFAULT_MODEL, help="The model for --serve: a hub id or a folder.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the model's chat template.")
@click.option("--max-tokens", type=click.IntRange(1, 2**32 - 1), help="Longest answer.", show_default="the server's")
@click.option("--temperature", type=float, help="0 is greedy.", show_default="the model's")
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="Repeats a sampled answer.")
def generate(target: str, serve: bool, model: str, **request: Any) -> None:
    """Stream an answer to PROMPT."""
    try:
        request["prompt"].encode()
    except UnicodeEncodeError:
        raise click.ClickException("PROMPT is not valid UTF-8") from None
    run_loop(_serve_and_print(model, request) if serve else _print_answer(target, **request))


async def _serve_and_print(model: str, request: dict[str, Any]) -> None:
    from ropeway.cli.supervisor import spread, supervised
    from ropeway.router.server import Router

    async def answer() -> None:
        await router.opened.wait()
        await _print_answer(router.address, **request)

    log_to_stderr(TelemetrySettings("text", "warning"))
    folder = model_folder(model, text=True, weights=True)
    router = Router(model, folder, RouterSettings(port=0, http_port=0, drain_timeout=0))
    workers = spread(WorkerSettings(max_num_seqs=1), workers=1)
    async with supervised(router, folder, workers, TelemetrySettings("text")) as watching:
        await first_of(asyncio.create_task(answer()), watching)


async def _print_answer(
    target: str, prompt: str, raw: bool, max_tokens: int | None, temperature: float | None, seed: int | None
) -> None:
    import grpc

    from ropeway.protos import inference_pb2 as api
    from ropeway.protos.inference_pb2_grpc import InferenceStub

    request = api.GenerateRequest(
        prompt=prompt,
        sampling=api.Sampling(temperature=temperature, seed=seed),
        stopping=api.Stopping(max_tokens=max_tokens),
    )
    async with grpc.aio.insecure_channel(target) as channel:
        server = InferenceStub(channel)
        try:
            if not raw and (await server.GetModelInfo(api.GetModelInfoRequest(), timeout=30)).has_chat_template:
                request.chat.messages.add(role="user", content=prompt)
            async for response in server.Generate(request):
                # A model's words must not drive the terminal.
                text = _CONTROL_CHARACTERS.sub("\ufffd", response.text) if sys.stdout.isatty() else response.text
                print(text, end="\n" if response.HasField("finish") else "", flush=True)
        except grpc.aio.AioRpcError as error:
            raise click.ClickException(f"{target} gave {error.code().name}: {error.details()}") from None
