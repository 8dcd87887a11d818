"""The ways a worker's process is told to end. Most have a thread, because the main one may be stuck in native code."""

import logging
import os
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from ropeway.protos.errors import StartupError
from ropeway.worker.health import Health

_log = logging.getLogger(__name__)
_LAST_ITERATION_SECONDS = 2.0
_NAMING_SECONDS = 2.0
_POLL_SECONDS = 0.05


def drain_on_signal(health: Health, supervised: bool) -> None:
    """SIGTERM or SIGINT starts a drain, and a second one makes its deadline final. A stuck loop does not hold it up.

    A supervised worker leaves SIGTERM to its router: systemd sends it to both, and the router still takes requests.
    """
    heeded = [signal.SIGINT] if supervised else [signal.SIGTERM, signal.SIGINT]
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)

    def watch() -> None:
        last_excused = time.monotonic()
        while not health.draining or (health.started and health.alive()):
            has_signal = select.select([signalled], [], [], _POLL_SECONDS if health.draining else None)[0]
            now = time.monotonic()
            if not (health.out_of_time or health.stuck):
                last_excused = now
            elif now - last_excused > _LAST_ITERATION_SECONDS:
                break
            if has_signal and os.read(signalled, 1)[0] in heeded:
                health.drain()
        os._exit(0)

    threading.Thread(target=watch, name="signals", daemon=True).start()


@contextmanager
def skipping_teardown() -> Iterator[None]:
    """End the process as soon as the block ends. Its other ranks then end too.

    NCCL's teardown waits for the other ranks, and for every graph that holds one of its collectives.
    """
    status = 1
    try:
        yield
        status = 0
    except (click.ClickException, StartupError) as error:
        click.ClickException(str(error)).show()
    except Exception:
        # A collective fails when another rank ends. The thread that watches the ranks then names it, and exits.
        time.sleep(_NAMING_SECONDS)
        _log.exception("The worker failed")
    finally:
        os._exit(status)


def exit_with_stdin() -> None:
    def watch() -> None:
        while os.read(0, 4096):
            pass
        os._exit(1)

    threading.Thread(target=watch, name="stdin", daemon=True).start()
