"""Ropeway's gRPC API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import fields

import grpc
import numpy as np

from ropeway.loadtest.drivers.contract import (
    STOP_BIAS,
    Driver,
    Embedded,
    Inputs,
    OnOutput,
    Request,
    RequestFailed,
    Usage,
)
from ropeway.loadtest.drivers.credentials import Credentials
from ropeway.loadtest.records import Sample, WorkerSample
from ropeway.protos import inference_pb2 as pb
from ropeway.protos.inference_pb2_grpc import InferenceStub
from ropeway.worker.scheduling.cost import Totals

STATUS_TIMEOUT_SECONDS = 2
MAX_RESPONSE_BYTES = 128 << 20
DIRECT = [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)]  # Either would be measured as the server.


class RopewayDriver:
    def __init__(self, channel: grpc.aio.Channel, credentials: Credentials, model: str = "") -> None:
        self._stub, self._credentials = InferenceStub(channel), credentials
        self._model = model

    async def describe(self) -> dict[str, str]:
        try:
            info = await self._stub.GetModelInfo(pb.GetModelInfoRequest(model=self._model), metadata=self._headers())
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        return {"model": info.model, "fingerprint": info.fingerprint}

    async def generate(self, request: Request, on_output: OnOutput) -> Usage:
        call = self._stub.Generate(_message(request, self._model), metadata=self._headers(request.tenant))
        last = pb.GenerateResponse()
        try:
            async for last in call:
                on_output(len(last.token_ids), last.token_ids, last.text)
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        finally:
            call.cancel()
        if not last.HasField("finish"):
            raise RequestFailed("bad_response", "the stream ended with no usage figures")
        usage, timings = last.finish.usage, last.finish.timings
        queue = timings.queue.ToNanoseconds() / 1e9 if timings.HasField("queue") else None
        return Usage(usage.prompt_tokens, usage.cached_prompt_tokens, usage.output_tokens, queue, timings.preemptions)

    async def embed(self, inputs: Inputs, tenant: str | None) -> Embedded:
        message = pb.EmbedRequest(model=self._model)
        for each in inputs:
            if isinstance(each, str):
                message.texts.append(each)
            else:
                message.token_ids.add(ids=each)
        try:
            response = await self._stub.Embed(message, metadata=self._headers(tenant))
        except grpc.aio.AioRpcError as error:
            raise self._failure(error) from None
        vectors = [np.asarray(each.values, "<f4").tobytes() for each in response.embeddings]
        return Embedded(vectors, response.usage.prompt_tokens)

    async def status(self, at: float) -> Sample | None:
        try:
            status = await self._stub.GetStatus(
                pb.GetStatusRequest(model=self._model), timeout=STATUS_TIMEOUT_SECONDS, metadata=self._headers()
            )
        except grpc.aio.AioRpcError:
            return None
        return Sample(at, status.waiting, tuple(map(worker_sample, status.workers)))

    def _headers(self, tenant: str | None = None) -> list[tuple[str, str]]:
        return list(self._credentials.headers(tenant).items())

    def _failure(self, error: grpc.aio.AioRpcError) -> RequestFailed:
        return self._credentials.failure(f"grpc_{error.code().name.lower()}", error.details() or "")


def worker_sample(status: pb.WorkerStatus) -> WorkerSample:
    totals = Totals(**{each.name: getattr(status.totals, each.name) for each in fields(Totals)})
    gauges = {each.name: getattr(status, each.name) for each in fields(WorkerSample) if each.name != "totals"}
    return WorkerSample(**gauges, totals=totals)


@asynccontextmanager
async def connect_ropeway(address: str, credentials: Credentials) -> AsyncIterator[Driver]:
    address, _, model = address.partition("#")
    options = [*DIRECT, ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES)]
    if address.startswith("grpcs://"):
        channel = grpc.aio.secure_channel(address.removeprefix("grpcs://"), credentials.tls.for_grpc, options)
    else:
        channel = grpc.aio.insecure_channel(address, options)
    async with channel:
        yield RopewayDriver(channel, credentials, model)


def _message(request: Request, model: str) -> pb.GenerateRequest:
    message = pb.GenerateRequest(
        model=model,
        # Left unset, the penalty would come from the model's generation_config.json.
        sampling=pb.Sampling(temperature=0, repetition_penalty=1),
        stopping=pb.Stopping(max_tokens=request.max_tokens, ignore_eos=not request.json_schema),
        speculate=request.speculate,
        cache_salt=request.cache_salt,
        adapter=request.adapter,
    )
    if request.json_schema:
        message.structured_output.json_schema = request.json_schema
    if request.messages:
        message.chat.MergeFrom(pb.Chat(messages=request.messages))
    else:
        message.prompt_tokens.ids.extend(request.prompt)
    if request.stop:
        length, token = request.stop
        message.stopping.min_tokens = length - 1
        message.stopping.stop_token_ids.append(token)
        message.sampling.logit_bias[token] = STOP_BIAS
    return message
