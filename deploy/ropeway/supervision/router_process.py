"""Internal: one process of a `RouterGroup`."""

import logging
import pickle
import signal
import sys

from ropeway.protos.errors import StartupError
from ropeway.router.processes.board import Board
from ropeway.supervision.router_group import ProcessSpec
from ropeway.supervision.signals import run_loop, until_signalled
from ropeway.supervision.worker_exit import exit_with_stdin
from ropeway.telemetry.logs import log_to_stderr
from ropeway.telemetry.traces import tracing


async def _serve(spec: ProcessSpec) -> None:
    from ropeway.router.auth.access import Access
    from ropeway.router.server import Router

    given = spec.router
    board = Board(spec.board_folder, spec.processes, spec.index)
    access = Access(given.settings, given.security)
    with tracing("ropeway-router", given.telemetry) as traces:
        router = Router(given.models, given.settings, access, traces, board)
        await until_signalled(router.serving(spec.own, spec.rejoining), [signal.SIGINT])


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process. The supervisor passes it on.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    spec: ProcessSpec = pickle.load(sys.stdin.buffer)
    exit_with_stdin()
    log_to_stderr(spec.router.telemetry)
    logging.getLogger("ropeway.startup").setLevel(logging.WARNING)  # The supervisor reports for the whole.
    try:
        run_loop(_serve(spec))
    except StartupError as error:
        logging.getLogger("ropeway.startup").error("%s", error)
        sys.exit(1)


main()
