"""Keeps track of the prompts of a `generate_many`. It makes no calls, so both clients share it."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ropeway.client._errors import InvalidRequest, RopewayError
from ropeway.client._requests import Prompt
from ropeway.client._results import Completion

MAX_CONCURRENCY = 1024


class Answers:
    def __init__(self, prompts: Iterable[Prompt], concurrency: int, return_exceptions: bool) -> None:
        if isinstance(prompts, str | bytes | Mapping):
            raise InvalidRequest(f"prompts must be a list, not {type(prompts).__name__}")
        if not 1 <= concurrency <= MAX_CONCURRENCY:
            raise InvalidRequest(f"concurrency is {concurrency}; it takes 1 to {MAX_CONCURRENCY}")
        self.prompts = list(prompts)
        self.callers = min(concurrency, len(self.prompts))
        self.in_order: list[Any] = [None] * len(self.prompts)
        self._return_exceptions = return_exceptions
        self._bar: Any = None

    def add(self, index: int, outcome: Completion | Exception) -> None:
        """Keep a prompt's answer. Raise its failure, unless the caller has asked for those too."""
        if isinstance(outcome, Exception) and not (self._return_exceptions and isinstance(outcome, RopewayError)):
            outcome.add_note(f"This is the failure of prompts[{index}].")
            raise outcome
        self.in_order[index] = outcome
        if self._bar is not None:
            self._bar.update()

    @contextmanager
    def progress(self, wanted: bool | None) -> Iterator[None]:
        """Show a bar on standard error. None shows it only to a person."""
        if sys.stderr is None or not (_is_watched() if wanted is None else wanted):
            yield
            return
        from tqdm import tqdm  # type: ignore[import-untyped]

        with tqdm(total=len(self.prompts), unit="prompt", smoothing=0) as self._bar:  # Answers end in bursts.
            yield


def _is_watched() -> bool:
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or sys.stderr.isatty()
