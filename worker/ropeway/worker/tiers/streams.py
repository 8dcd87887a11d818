"""Orders a thread's copies after the iterations that have been launched, and keeps them off the iterations' stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def mark(device: torch.device) -> Any:
    """Return the end of what this thread has launched. A CPU has finished all that already."""
    return torch.cuda.current_stream().record_event() if device.type == "cuda" else None


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def copying(self, after: Any = None) -> Iterator[None]:
        """Launch the block's copies on this stream, after a `mark`, and wait for them at its end."""
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._device)  # A new thread starts on GPU 0, and would open a context there.
        with torch.cuda.stream(self._stream):
            if after is not None:
                self._stream.wait_event(after)
            try:
                yield
            finally:
                # Such an event sleeps, where the stream's own wait would spin.
                self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
