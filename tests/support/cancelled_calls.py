"""Runs a router, has another process cancel calls to it, and prints by how many bytes a call its heap has grown."""

import asyncio
import gc
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import grpc
import uvloop

from ropeway.protos import inference_pb2 as api
from ropeway.protos.inference_pb2_grpc import InferenceStub
from ropeway.router.server import Router
from ropeway.router.settings import RouterSettings, ServedModel
from ropeway.telemetry.heap import bytes_in_use

CALLS = 450


def cancel_calls(address):
    """Leave at each stage in turn: as the call is sent, at its first token, and at its last."""
    with grpc.insecure_channel(address) as channel:
        stub = InferenceStub(channel)
        for number in range(CALLS):
            call = stub.Generate(api.GenerateRequest(prompt="hi", stopping={"max_tokens": [9, 30, 1][number % 3]}))
            if number % 3:
                next(call)
            call.cancel()


async def measure(folder, worker):
    router = Router([ServedModel("model", Path(folder), workers=(worker,))], RouterSettings(port=0, http_port=0))
    readings = []
    async with router.serving():
        await router.opened.wait()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as caller:
            for _ in range(4):
                await asyncio.wrap_future(caller.submit(cancel_calls, router.address))
                await asyncio.sleep(0.3)
                gc.collect()
                readings.append(bytes_in_use())
    # A leak shows in every round, and a pool that has grown to its size only in some.
    return min(after - before for before, after in itertools.pairwise(readings)) / CALLS


if __name__ == "__main__":
    print(uvloop.run(measure(*sys.argv[1:])))
