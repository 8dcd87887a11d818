"""Keeps a child process running: it is restarted when it ends or hangs, after a pause that grows while it keeps on."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import click

_log = logging.getLogger(__name__)
_LONGEST_SOCKET_FOLDER = 64  # A socket's whole path may be about 100 bytes.
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0
_LONGEST_PAUSE_BEFORE_OPENING = 300.0  # Each try takes processor time from the processes that do work.


def private_folder() -> "tempfile.TemporaryDirectory[str]":
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_SOCKET_FOLDER else "/tmp"
    return tempfile.TemporaryDirectory(prefix="ropeway-", dir=parent)


async def keep(
    name: str,
    start: Callable[[], AbstractAsyncContextManager[tuple[asyncio.subprocess.Process, Callable[[], bool]]]],
    opened: asyncio.Event,
    failed_start_is_fatal: Callable[[], bool] = lambda: True,
) -> None:
    """Start a process, and restart it whenever it ends or hangs.

    `start` gives the process and a test of whether it has hung. Until `opened` is set, an end is a failed start.
    """
    pause = _FIRST_PAUSE_SECONDS
    while True:
        began = time.monotonic()
        async with start() as (process, hung):
            news = await _end_of(process, hung)
        if opened.is_set():
            ran_long = time.monotonic() - began > 2 * _LONGEST_PAUSE_SECONDS
            pause = _FIRST_PAUSE_SECONDS if ran_long else min(pause, _LONGEST_PAUSE_SECONDS)
            _log.error("%s %s; restarting it in %g s", name, news, pause)
        elif failed_start_is_fatal():
            raise click.ClickException(f"{name} {news} before the server was ready")
        else:
            _log.error(
                "%s %s before its model was ready, so that is not served; trying again in %g s", name, news, pause
            )
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_BEFORE_OPENING)


async def _end_of(process: asyncio.subprocess.Process, hung: Callable[[], bool]) -> str:
    while (status := process.returncode) is None:
        if hung():
            return "hung"
        await asyncio.sleep(0.05)
    return f"exited with status {status}" if status >= 0 else f"died of signal {-status}"


async def cancel(tasks: list["asyncio.Future[Any]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def child(*arguments: str, seconds_to_finish: float) -> AsyncIterator[asyncio.subprocess.Process]:
    """Run a Python module. It must exit when its standard input closes, which happens however this process ends.

    If the block is cancelled, the child gets SIGINT and that many seconds before it is killed.
    """
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", *arguments),
        stdin=subprocess.PIPE,
        env={name: value for name, value in os.environ.items() if not name.startswith("ROPEWAY_")},
        start_new_session=True,  # Ctrl-C is for the parent, which lets streams finish first.
    )
    try:
        yield process
    except asyncio.CancelledError:
        if seconds_to_finish:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.send_signal(signal.SIGINT)
                async with asyncio.timeout(seconds_to_finish):
                    await process.wait()
        raise
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        await asyncio.to_thread(_reap_group, process.pid)


def _reap_group(group: int) -> None:
    """A killed worker's ranks die with it. A container's first process inherits them, and must reap them."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-group, 0)
