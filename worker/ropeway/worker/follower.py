"""Internal: the program of a tensor-parallel worker's ranks 1 and up. Rank 0 starts it, with a connection to itself."""

import ctypes
import gc
import logging
import os
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.imports import lasting_imports

_PR_SET_PDEATHSIG = 1


def main(leader: Connection, leader_pid: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # They may reach the whole group, and rank 0 still has to drain.
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # A closed connection would not end a follower that is frozen, or in a collective.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != leader_pid:
        return
    logging.disable()  # Rank 0 logs the same.
    try:
        _follow(leader)
    except Exception as error:
        with suppress(OSError):  # Rank 0 may have gone.
            leader.send(str(error) if isinstance(error, UnsupportedError) else traceback.format_exc())
    os._exit(1)  # torch's own shutdown would wait for the other ranks.


def _follow(leader: Connection) -> None:
    with lasting_imports():
        from ropeway.worker.parallel import steps
        from ropeway.worker.startup import process_group
        from ropeway.worker.startup.preparation import prepare
        from ropeway.worker.startup.tier_setup import start_mover

    rank, folder, settings, store_port = leader.recv()
    ranks = process_group.join(process_group.connect_to_store(store_port), rank, settings)
    prepared = prepare(folder, settings, ranks)
    shared = steps.Leader(leader)
    start_mover(prepared, shared.send)
    gc.freeze()
    steps.follow(prepared.runner, shared, prepared.model.kernels.lora_dtype)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), int(sys.argv[2]))
