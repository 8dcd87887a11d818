"""Counts the memory that requests hold, as bytes or as what was made of them, over HTTP and gRPC together."""

from collections import Counter
from typing import Self

from ropeway.router.errors import Overloaded

MAX_HELD_BYTES = 256 << 20
SMALL_BYTES = 64 << 10  # A request this small is not counted, so that a few large ones cannot shut everyone out.
_BYTES_PER_TOKEN = 16  # This much of a request for each of its tokens is bounded by the limits of the queue.


class HeldBytes:
    """One tenant may hold half of the limit."""

    def __init__(self, limit: int = MAX_HELD_BYTES, what: str = "requests") -> None:
        self._what = what
        self.limit = limit
        self.total = 0
        self._by_tenant: Counter[str] = Counter()

    def hold(self, tenant: str, size: int) -> None:
        if self.total + size > self.limit:
            raise Overloaded(f"the router already holds its limit of {self.limit} bytes of {self._what}")
        if self._by_tenant[tenant] + size > self.limit // 2:
            raise Overloaded(f"this tenant already holds its limit of {self.limit // 2} bytes of {self._what}")
        self.total += size
        self._by_tenant[tenant] += size

    def release(self, tenant: str, size: int) -> None:
        self.total -= size
        self._by_tenant[tenant] -= size
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]


class Holding:
    """What one request holds. It counts until the `with` block ends."""

    def __init__(self, held: HeldBytes, tenant: str = "") -> None:
        self.tenant = tenant
        self._held = held
        self.size = 0  # It stays 0 for a small request.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._release(self.size)

    def grow_to(self, size: int) -> None:
        """Count so many bytes in all, or raise Overloaded."""
        if size > max(self.size, SMALL_BYTES):
            self._held.hold(self.tenant, size - self.size)
            self.size = size

    def move_to(self, held: HeldBytes) -> None:
        """Count against another limit from now on, or raise Overloaded."""
        size = self.size
        if size:
            held.hold(self.tenant, size)
            self._held.release(self.tenant, size)
        self._held = held

    def queued(self, prompt_tokens: int) -> None:
        """Stop counting the text of a prompt that is in the queue. Text that did not become tokens still counts."""
        self._release(min(self.size, prompt_tokens * _BYTES_PER_TOKEN))

    def _release(self, size: int) -> None:
        if size:
            self._held.release(self.tenant, size)
            self.size -= size
