"""Small servers on loopback that speak each protocol that the load tester does."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
from aiohttp import web

from ropeway.protos import inference_pb2 as pb
from ropeway.protos.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server

FAULTY = 20  # A server's fault strikes the request with this output length, and so spares the warm-up.
ROLE_PAUSE = 0.03


class Servers(InferenceServicer):
    """Three servers that log their requests in one list, and commit the same fault."""

    def __init__(self):
        self.log = []
        self.fault = None
        self.refusing = False
        self.running_counts = False
        self.stalled_until = 0.0

    async def start(self):
        self._grpc = grpc.aio.server()
        add_InferenceServicer_to_server(self, self._grpc)
        self.ropeway = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        await self._grpc.start()
        app = web.Application()
        app.add_routes([web.get("/props", self.props), web.post("/completion", self.completion)])
        app.add_routes(
            [web.get("/v1/models", self.models), web.post("/v1/{kind:(chat/)?}completions", self.openai_completion)]
        )
        self._http = web.AppRunner(app, handler_cancellation=True)
        await self._http.setup()
        await web.TCPSite(self._http, "127.0.0.1", 0).start()
        self.llama = f"http://127.0.0.1:{self._http.addresses[0][1]}"
        self.openai = f"{self.llama}/v1"

    async def stop(self):
        await self._grpc.stop(None)
        await self._http.cleanup()

    async def answer(self, server, request, prompt, wanted):
        self.log.append(SimpleNamespace(server=server, request=request, prompt=prompt))
        fault = "refuse" if self.refusing else self.fault if wanted == FAULTY else None
        if fault == "stall":
            self.stalled_until = time.monotonic() + 2
        await asyncio.sleep(self.stalled_until - time.monotonic())
        if fault == "hang":
            await asyncio.Event().wait()
        return fault, pb.Usage(
            prompt_tokens=len(prompt) - (fault == "truncate"),
            cached_prompt_tokens=16 * (fault == "cache"),
            output_tokens=wanted - (fault == "short"),
        )

    async def GetModelInfo(self, request, context):
        return pb.GetModelInfoResponse(model="tiny", fingerprint="f00d")

    async def Generate(self, request, context):
        prompt = list(request.prompt_tokens.ids)
        fault, usage = await self.answer("ropeway", request, prompt, request.stopping.max_tokens)
        if fault == "refuse":
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "[/full]\n\x1b[2J")
        for index in range(0, usage.output_tokens, 3):
            yield pb.GenerateResponse(token_ids=[7] * min(3, usage.output_tokens - index))
        if fault != "cut":
            yield pb.GenerateResponse(finish=pb.Finish(usage=usage))

    async def props(self, request):
        return web.json_response({"model_path": "tiny.gguf", "build_info": "b1"})

    async def completion(self, request):
        body = await request.json()
        fault, usage = await self.answer("llama", body, body["prompt"], body["n_predict"])
        if fault == "refuse":
            return web.Response(status=503, text="busy")
        # Every other token is held back, the last one included, as if it ended in mid-character.
        events = [{"stop": False, "tokens_predicted": count} for count in range(1, usage.output_tokens, 2)]
        last = {
            "stop": True,
            "tokens_predicted": usage.output_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "timings": {"cache_n": usage.cached_prompt_tokens},
            "prompt": "long " * 200_000,
        }
        events += {"cut": [], "error": [{"error": {"message": "no"}}], "garble": [[]]}.get(fault, [last])
        return web.Response(text=":\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events))

    async def models(self, request):
        return web.json_response({"data": [{"id": "first"}, {"id": "second"}]})

    async def openai_completion(self, request):
        """An empty role chunk, a pause, and then four tokens in each chunk. It knows nothing of min_tokens."""
        body, chat = await request.json(), request.match_info["kind"]
        body["headers"] = dict(request.headers)
        fault, usage = await self.answer("openai", body, body["messages" if chat else "prompt"], body["max_tokens"])
        if fault == "refuse":
            return web.Response(status=429, text=f"too much for {request.headers.get('Authorization')}")
        await (response := web.StreamResponse()).prepare(request)

        async def send(text, count, **more):
            choice = {"delta": {"role": "assistant", "content": text}} if chat else {"text": text}
            event = {"choices": [choice], "usage": counts(count) if self.running_counts else None} | more
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        def counts(output):
            details = {"cached_tokens": usage.cached_prompt_tokens}
            return {"prompt_tokens": usage.prompt_tokens, "completion_tokens": output, "prompt_tokens_details": details}

        await send("", 0)
        await asyncio.sleep(ROLE_PAUSE)
        for sent in range(0, usage.output_tokens, 4):
            await send("abcd"[: usage.output_tokens - sent], min(sent + 4, usage.output_tokens))
        last = {"cut": {}, "error": {"error": {"message": "no"}}, "garble": {"usage": "many"}}
        await send("", usage.output_tokens, choices=[], **last.get(fault, {"usage": counts(usage.output_tokens)}))
        await response.write(b"data: [DONE]\n\n")
        return response


@contextmanager
def scripted_servers():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    servers = Servers()
    try:
        asyncio.run_coroutine_threadsafe(servers.start(), loop).result()
        yield servers
        asyncio.run_coroutine_threadsafe(servers.stop(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
