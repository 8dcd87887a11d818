"""How many requests a router holds at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from ropeway.router.errors import Overloaded, Unavailable


class Admission:
    """A request counts from before it is tokenized until its last message is sent, wherever it waits meanwhile."""

    def __init__(self, max_queued: int) -> None:
        self.live = 0
        self.draining = False
        self._max_queued = max_queued

    @contextmanager
    def hold(self, seats: int) -> Iterator[None]:
        """`seats` is how many requests the workers can run at once."""
        if self.draining:
            raise Unavailable("the server is shutting down")
        if self.live >= seats + self._max_queued:
            raise Overloaded(f"the queue is full: --max-queued-requests is {self._max_queued}")
        self.live += 1
        try:
            yield
        finally:
            self.live -= 1
