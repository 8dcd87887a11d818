"""One request's answer: timed as it arrives, and checked against what was asked."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from xxhash import xxh3_64_hexdigest

from ropeway.loadtest.drivers import Driver, Embedded, Inputs, Request, RequestFailed, Usage
from ropeway.loadtest.records import CANCELLED, COMPLETED, Record
from ropeway.loadtest.workload import Row

Clock = Callable[[], float]


class _HangUp(Exception):
    pass


class Answer:
    def __init__(self, row: Row, request: Request, clock: Clock) -> None:
        self._row, self._request, self._clock = row, request, clock
        self._times: list[float] = []
        self._counts: list[int] = []
        self._pieces: list[str] = []
        self._received = 0
        self.token_ids: list[int] = []  # Up to the first that the server did not give.

    @property
    def text(self) -> str:
        # JSON can spell half of a surrogate pair, which no encoder would take.
        return "".join(self._pieces).encode(errors="replace").decode()

    async def receive(self, driver: Driver, index: int, planned: float | None, timeout_seconds: float) -> Record:
        """Send the request. Without a planned time, it is due now."""
        outcome, detail, usage, started = COMPLETED, "", None, self._clock()
        try:
            async with asyncio.timeout(timeout_seconds):
                reported = await driver.generate(self._request, self._on_output)
            self._reconcile(reported)
            usage = reported
        except _HangUp:
            outcome = CANCELLED
        except (RequestFailed, TimeoutError) as error:
            outcome, detail = _failure(error, timeout_seconds)
        ended, digest = self._clock(), self._digest() if usage else None
        usage = usage or Usage(self._row.prompt_tokens, 0, self._received)
        return Record(
            row=index,
            tenant=self._row.tenant,
            outcome=outcome,
            planned=started if planned is None else planned,
            started=started,
            first_token=self._times[0] if self._times else None,
            ended=ended,
            queue_seconds=usage.queue_seconds,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_prompt_tokens,
            output_tokens=usage.output_tokens,
            preemptions=usage.preemptions,
            digest=digest,
            # The tokens of one message share the wait for it equally.
            gaps=np.repeat(np.diff(self._times) / self._counts[1:], self._counts[1:]),
            detail=detail,
        )

    def _on_output(self, count: int, token_ids: Sequence[int], text: str) -> None:
        if text:
            self._pieces.append(text)
        if count <= 0:
            return
        self._times.append(self._clock())
        self._counts.append(count)
        if len(self.token_ids) == self._received and len(token_ids) == count:
            self.token_ids += token_ids
        self._received += count
        if self._received > self._request.max_tokens:
            self._times.clear()  # A wild count must not size an array.
            self._counts.clear()
            raise RequestFailed("wrong_length", f"asked for {self._request.max_tokens} tokens; the server sent more")
        if self._row.cancels and self._received >= self._row.output_tokens:
            raise _HangUp

    def _reconcile(self, usage: Usage) -> None:
        """Refuse an answer for which the server did other work than it was asked to."""
        request = self._request
        if self._row.cancels and usage.counted_messages:
            raise RequestFailed("not_cancelled", "--cancel-share needs a server that counts its tokens as it streams")
        wanted = request.stop[0] if request.stop else request.max_tokens
        if request.json_schema:
            wanted = min(wanted, usage.output_tokens)
        if usage.counted_messages and self._received <= usage.output_tokens == wanted:
            # Only the total is known, so the messages share it evenly.
            self._counts = np.diff(np.arange(len(self._counts) + 1) * wanted // len(self._counts)).tolist()
            self._received = wanted
        if not wanted == usage.output_tokens == self._received:
            hint = "; --stop-share needs min_tokens, stop_token_ids and logit_bias" if request.stop else ""
            raise RequestFailed(
                "wrong_length",
                f"asked for {wanted} tokens; the server sent {self._received} and reported {usage.output_tokens}{hint}",
            )
        if request.prompt and usage.prompt_tokens != len(request.prompt):
            raise RequestFailed(
                "wrong_length", f"sent {len(request.prompt)} prompt tokens; the server reported {usage.prompt_tokens}"
            )
        if usage.cached_prompt_tokens and not request.shares_prefix:
            raise RequestFailed(
                "cached_prompt",
                f"{usage.cached_prompt_tokens} prompt tokens came from a cache; use a seed that is new to this server",
            )

    def _digest(self) -> str:
        """Of the ids if the server gave them all, and otherwise of the text."""
        whole = len(self.token_ids) == self._received
        return xxh3_64_hexdigest((str(self.token_ids) if whole else self.text).encode())


class Vectors:
    """The answer to a request for embeddings. It comes whole, which counts as its first token too."""

    def __init__(self, row: Row, inputs: Inputs, clock: Clock) -> None:
        self._row = row
        self._inputs = inputs
        self._clock = clock

    async def receive(self, driver: Driver, index: int, planned: float | None, timeout_seconds: float) -> Record:
        """Send the request. Without a planned time, it is due now."""
        started = self._clock()
        record = partial(
            Record,
            row=index,
            tenant=self._row.tenant,
            planned=started if planned is None else planned,
            started=started,
            output_tokens=0,
        )
        try:
            async with asyncio.timeout(timeout_seconds):
                answer = await driver.embed(self._inputs, self._row.tenant)
            self._check(answer)
        except (RequestFailed, TimeoutError) as error:
            outcome, detail = _failure(error, timeout_seconds)
            tokens = self._row.prompt_tokens * len(self._inputs)
            return record(outcome=outcome, detail=detail, first_token=None, ended=self._clock(), prompt_tokens=tokens)
        ended = self._clock()
        digest = xxh3_64_hexdigest(b"".join(answer.vectors))
        return record(first_token=ended, ended=ended, prompt_tokens=answer.prompt_tokens, digest=digest)

    def _check(self, answer: Embedded) -> None:
        """Refuse an answer for which the server did less work than it was asked to."""
        if len(answer.vectors) != len(self._inputs):
            raise RequestFailed("wrong_length", f"sent {len(self._inputs)} inputs; got {len(answer.vectors)} vectors")
        sent = sum(map(len, self._inputs))
        if self._row.text is None and answer.prompt_tokens != sent:
            raise RequestFailed(
                "wrong_length", f"sent {sent} prompt tokens; the server reported {answer.prompt_tokens}"
            )


def _failure(error: RequestFailed | TimeoutError, timeout_seconds: float) -> tuple[str, str]:
    """Return a failure's kind and its message."""
    if isinstance(error, RequestFailed):
        return error.kind, str(error)
    return "timeout", f"not finished after {timeout_seconds:g} s"
