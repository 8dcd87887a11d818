"""Runs a server's event loop until a signal asks it to drain."""

import asyncio
import os
import signal
from collections.abc import Collection, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any


def run_loop(main: Coroutine[Any, Any, None]) -> None:
    import uvloop

    uvloop.run(main)


async def until_signalled(
    serving: AbstractAsyncContextManager["asyncio.Future[Any]"],
    heeded: Collection[int] = (signal.SIGTERM, signal.SIGINT),
) -> None:
    """The first signal starts a drain, and a second ends the process."""
    loop = asyncio.get_running_loop()
    signalled = asyncio.Event()

    def on_signal(number: int) -> None:
        if signalled.is_set():
            os._exit(128 + number)
        signalled.set()

    for number in heeded:
        loop.add_signal_handler(number, on_signal, number)
    async with serving as watching:
        await first_of(asyncio.create_task(signalled.wait()), watching)


async def first_of(*tasks: "asyncio.Future[Any] | None") -> None:
    """Wait for one to end, and raise what it raised."""
    done, _ = await asyncio.wait(filter(None, tasks), return_when=asyncio.FIRST_COMPLETED)
    await asyncio.gather(*done)
