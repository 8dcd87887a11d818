"""Ties a request to the version that answers it."""

from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Pin:
    """The workers' fingerprint, and the digest of any adapter, that a request must run with.

    The choices of an HTTP request share one, because their answer names one fingerprint. A pin is set while any of
    them is on a worker, and for good once one has output. Until then a request may go to any version.
    """

    fingerprint: str | None = None
    adapter: str = ""
    is_final: bool = False  # There is output, or the caller gave a fingerprint.
    _attempts: int = 0  # Those that are on workers now.

    @property
    def has_one_holder(self) -> bool:
        """Whether the end of one attempt would unset the pin."""
        return self._attempts == 1 and not self.is_final

    def hold(self, fingerprint: str, adapter: str) -> None:
        self.fingerprint = fingerprint
        self.adapter = adapter
        self._attempts += 1

    def release(self) -> None:
        if self.has_one_holder:
            self.fingerprint = None
        self._attempts -= 1
