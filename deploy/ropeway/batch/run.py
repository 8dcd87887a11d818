"""Sends the rows of a batch that have no result yet."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import click
from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn

from ropeway.batch.models import Models
from ropeway.batch.openai_rows import OpenAIRow
from ropeway.batch.pooling_rows import PoolingRow
from ropeway.batch.results import Results
from ropeway.batch.rows import Row, Rows
from ropeway.cli.flags.connection import connect, explain
from ropeway.cli.flags.request import as_prompt, check_template_flags, system_messages
from ropeway.cli.terminal.progress import bars, description_column
from ropeway.cli.terminal.screen import one_line
from ropeway.client import (
    AsyncClient,
    DeadlineExceeded,
    Embeddings,
    InvalidRequest,
    ModelInfo,
    Overloaded,
    Prompt,
    Ranking,
    ServerError,
)

Result = TypeVar("Result")

_LONGEST_WAIT_SECONDS = 3600


class Run:
    def __init__(self, rows: Rows, models: Models, flags: Mapping[str, Any], results: Results) -> None:
        self._rows = rows
        self._flags = flags
        self._results = results
        # By a row's model and adapter, since an adapter may have a chat template that the model lacks.
        self._infos = {("", ""): models.default} if models.default else {}
        self._told_of_overload = False
        self._client: AsyncClient
        if rows.is_openai:
            from ropeway.batch.openai_answer import MessageClient, OpenAIAnswers  # It imports much of the router.

            self._client = client = connect(MessageClient, flags, model=None)
            self._openai = OpenAIAnswers(client, models, flags, self._patiently)
        else:
            self._client = connect(AsyncClient, flags)

    async def all(self) -> None:
        """Answer the pending rows, and name those that fail. A failure that would befall every row ends the run."""
        pending = self._rows.without(self._results.done)

        async def work() -> None:
            for row in pending:
                if problem := await (self._answer_openai(row) if isinstance(row, OpenAIRow) else self._answer(row)):
                    self._say(f"Line {row.line} failed: {problem}")
                    await asyncio.sleep(0)  # The client may refuse a row without yielding, and Ctrl-C needs a turn.
                progress.advance(bar)

        with bars(description_column(), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()) as progress:
            self._console = progress.console
            bar = progress.add_task("Rows", total=len(self._rows.digests), completed=len(self._results.done))
            try:
                async with self._client, asyncio.TaskGroup() as group:
                    for _ in range(self._flags["concurrency"]):
                        group.create_task(work())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    def _say(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    async def _answer(self, row: Row | PoolingRow) -> str | None:
        """Write the row's result, or return why it has none."""
        try:
            info = await self._info(row)
            await (self._pool(row, info) if isinstance(row, PoolingRow) else self._generate(row, info))
        except (InvalidRequest, DeadlineExceeded, ServerError) as error:
            return explain(error)
        except click.ClickException as error:
            return error.message
        return None

    async def _generate(self, row: Row, info: ModelInfo) -> None:
        if row.names_model:
            check_template_flags(self._flags, info)
        answer = await self._patiently(partial(self._client.generate, self._prompt(row, info), **row.options))
        self._results.add(row, answer, info.model)

    async def _pool(self, row: PoolingRow, info: ModelInfo) -> None:
        answer: Embeddings | Ranking
        if row.query is None:
            answer = await self._patiently(partial(self._client.embed, row.texts, **row.options))
        else:
            answer = await self._patiently(partial(self._client.rerank, row.query, row.texts, **row.options))
        self._results.add_pooled(row, answer, info.model)

    async def _answer_openai(self, row: OpenAIRow) -> str | None:
        """Write the row's record, and return its error if it has one."""
        record, model = await self._openai.result(row)
        self._results.add_record(row, record, model)
        return one_line(record["error"]["message"]) if record["error"] else None

    async def _patiently(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Repeat the call while a quota or a full queue refuses it, since nobody is waiting for any one row."""
        while True:
            try:
                return await call()
            except Overloaded as error:
                wait = error.retry_after or 1
                if wait > _LONGEST_WAIT_SECONDS:
                    raise
                if not self._told_of_overload:
                    self._told_of_overload = True
                    self._say(f"Waiting, because {explain(error)}")
            await asyncio.sleep(wait)

    async def _info(self, row: Row | PoolingRow) -> ModelInfo:
        model = row.options.get("model") or ""
        adapter = row.options.get("adapter") or ""
        if (model, adapter) not in self._infos:
            ask = partial(self._client.model_info, model=model, adapter=adapter)
            self._infos[model, adapter] = await self._patiently(ask)
        return self._infos[model, adapter]

    def _prompt(self, row: Row, info: ModelInfo) -> Prompt:
        if row.messages:
            own = row.messages[0]["role"] == "system"
            return [*system_messages(None if own else self._flags["system"]), *row.messages]
        if not isinstance(row.prompt, str):
            return row.prompt or []
        return as_prompt(row.prompt, self._flags, info)
