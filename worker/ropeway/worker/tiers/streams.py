"""Orders a thread's copies after the iterations that have been launched, and keeps them off the iterations' stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def mark(device: torch.device) -> Any:
    """Return the end of what this thread has launched. A CPU has finished all that already."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def copying(self, after: Any = None) -> Iterator[None]:
        """Launch the block's copies on this stream, after a `mark`, and wait for them at its end."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            if after is not None:
                self._stream.wait_event(after)
            try:
                yield
            finally:
                done: Any = torch.cuda.Event(blocking=True)
                done.record()
                done.synchronize()  # It sleeps, where the stream's own wait would spin.
