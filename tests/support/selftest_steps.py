"""Self-test steps for the tests of the suite. They live here because a child process must be able to import them."""

import os
import signal
import time

from ropeway.loadtest.selftest.findings import Check


def works(bench):
    yield Check("fine", 0)


def raises(bench):
    yield from works(bench)
    yield 1 / 0


def dies(bench):
    yield from works(bench)
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(bench):
    yield from works(bench)
    signal.pause()


def meets_another(bench):
    """Ends only once a second step has begun. The profile's path is a folder that the steps share."""
    (bench.profile / bench.scratch.name).touch()
    while len(list(bench.profile.iterdir())) < 2:
        time.sleep(0.01)
    yield from works(bench)
