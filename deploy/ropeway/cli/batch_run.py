"""Sends the rows of a batch that have no result yet."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn

from ropeway.cli.batch_input import Row, Rows
from ropeway.cli.batch_results import Results
from ropeway.cli.connection import explain
from ropeway.cli.progress import bars, description_column
from ropeway.cli.request_options import as_prompt, system_messages
from ropeway.client import (
    AsyncClient,
    Completion,
    DeadlineExceeded,
    InvalidRequest,
    ModelInfo,
    Overloaded,
    Prompt,
    ServerError,
)

_LONGEST_WAIT_SECONDS = 3600


class Run:
    def __init__(self, client: AsyncClient, info: ModelInfo, flags: Mapping[str, Any], results: Results) -> None:
        self._client, self._info, self._flags, self._results = client, info, flags, results
        self._told_of_overload = False

    async def all(self, rows: Rows) -> None:
        """A row that fails is named and left without a result. A failure that would befall every row ends the run."""
        pending = rows.without(self._results.done)

        def say(text: str) -> None:
            progress.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

        async def work() -> None:
            for row in pending:
                try:
                    self._results.add(row, await self._answer(row, say))
                except (InvalidRequest, DeadlineExceeded, ServerError) as error:
                    say(f"Line {row.line} failed: {explain(error)}")
                    await asyncio.sleep(0)  # The client may refuse a row without yielding, and Ctrl-C needs a turn.
                progress.advance(bar)

        with bars(description_column(), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()) as progress:
            bar = progress.add_task("Rows", total=len(rows.digests), completed=len(self._results.done))
            try:
                async with self._client, asyncio.TaskGroup() as group:
                    for _ in range(self._flags["concurrency"]):
                        group.create_task(work())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _answer(self, row: Row, say: Callable[[str], None]) -> Completion:
        """Nobody is waiting for any one row, so it outwaits a quota or a full queue."""
        while True:
            try:
                return await self._client.generate(self._prompt(row), **row.options)
            except Overloaded as error:
                if (wait := error.retry_after or 1) > _LONGEST_WAIT_SECONDS:
                    raise
                if not self._told_of_overload:
                    self._told_of_overload = True
                    say(f"Waiting, because {explain(error)}")
            await asyncio.sleep(wait)

    def _prompt(self, row: Row) -> Prompt:
        if row.messages:
            own = row.messages[0]["role"] == "system"
            return [*system_messages(None if own else self._flags["system"]), *row.messages]
        return as_prompt(row.prompt, self._flags, self._info) if isinstance(row.prompt, str) else row.prompt or []
