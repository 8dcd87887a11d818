"""When a failed start ends a server with several models. Each worker is a process that only waits or exits."""

import asyncio
import contextlib
import sys
from pathlib import Path

import click
import pytest

from ropeway.router.settings import ServedModel
from ropeway.supervision import children
from ropeway.supervision.supervisor import OwnModel, supervised
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.worker.settings import WorkerSettings


class Machine:
    """A router that is still waiting for its models, and the processes that the supervisor starts."""

    def __init__(self):
        self.opened = asyncio.Event()
        self.links = set()
        self.started = {name: asyncio.Queue() for name in "ab"}

    def linked(self, address):
        return address in self.links

    @contextlib.asynccontextmanager
    async def serving(self, own):
        yield asyncio.get_running_loop().create_future()

    @contextlib.asynccontextmanager
    async def child(self, *arguments, seconds_to_finish):
        process = await asyncio.create_subprocess_exec(sys.executable, "-S", "-c", "import time; time.sleep(60)")
        self.started[arguments[-1]].put_nowait(process)
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def run(monkeypatch, first_recovers):
    async def main():
        machine = Machine()
        monkeypatch.setattr(children, "child", machine.child)
        models = [OwnModel(ServedModel(name, Path(name), workers=(name,)), [WorkerSettings()]) for name in "ab"]
        async with supervised(machine, models, TelemetrySettings()) as watching:
            (await machine.started["a"].get()).kill()
            await machine.started["a"].get()
            if first_recovers:
                machine.links.add("a")
                await asyncio.sleep(0.2)
            (await machine.started["b"].get()).kill()
            restarted = asyncio.create_task(machine.started["b"].get())
            [done], _ = await asyncio.wait([watching, restarted], return_when=asyncio.FIRST_COMPLETED)
            return done.result()

    return asyncio.run(main())


def test_a_server_ends_once_every_model_has_failed_to_start(monkeypatch):
    with pytest.raises(click.ClickException, match="b of b died of signal 9 before the server was ready"):
        run(monkeypatch, first_recovers=False)


def test_a_model_that_started_at_its_second_try_keeps_the_server_up(monkeypatch, caplog):
    run(monkeypatch, first_recovers=True)

    assert "b of b died of signal 9 before its model was ready" in caplog.text
