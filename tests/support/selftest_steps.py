"""Self-test steps that go wrong. They live here because a child process must be able to import them."""

import os
import signal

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
