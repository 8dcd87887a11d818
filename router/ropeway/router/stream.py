"""One live request: tokens come in from a worker, and responses go out as fast as the caller takes them."""

import asyncio
import time
from collections.abc import Mapping
from datetime import timedelta

from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.router.errors import InvalidRequest, Overloaded, RequestError
from ropeway.router.text_stream import TextStream
from ropeway.router.validation import ValidRequest

MAX_UNSENT_TOKENS = 8192


class Stream:
    def __init__(self, request_id: str, request: ValidRequest, pieces: Mapping[int, bytes], arrived: float) -> None:
        self.request_id, self.request = request_id, request
        self.length = 0  # Of the output, resumed tokens included.
        self.preemptions = 0
        self.started: float | None = None
        self._arrived, self._first_token = arrived, 0.0
        self._pieces, self._text = pieces, TextStream(request.stops)
        self._min_tokens, self._max_tokens = request.submit.min_tokens, request.submit.max_tokens
        self._reason: api.FinishReason | None = None
        self._error: RequestError | None = None
        self._wake = asyncio.Event()
        for token in request.submit.output:
            if self._reason is not None:
                raise InvalidRequest(f"resume_token_ids goes on after the output's end, which is token {self.length}")
            self._advance(token)  # The caller already has this text.
        self._unsent = api.GenerateResponse(request_id=request_id, seed=request.submit.seed, index=self.length)
        self._unsent_text: list[str] = []
        if self._reason is not None:
            self._finish()

    @property
    def ended(self) -> bool:
        return self._reason is not None or self._error is not None

    @property
    def ended_by_its_tokens(self) -> bool:
        """If so, the worker has seen that for itself."""
        return self._reason is not None and self._text.matched_stop is None

    def push(self, token: int, logprobs: link_pb2.Logprobs | None) -> None:
        if len(self._unsent_text) >= MAX_UNSENT_TOKENS:
            self.fail(Overloaded(f"the caller fell {MAX_UNSENT_TOKENS} tokens behind in reading the stream"))
            return
        self._first_token = self._first_token or time.monotonic()
        self._unsent_text.append(self._advance(token))
        self._unsent.token_ids.append(token)
        if logprobs is not None:
            top = zip(logprobs.top_ids, logprobs.top_logprobs, strict=True)
            self._unsent.logprobs.add(logprob=logprobs.logprob, top=[{"token_id": t, "logprob": p} for t, p in top])
        if self._reason is not None:
            self._finish()
        self._wake.set()

    def fail(self, error: RequestError) -> None:
        if not self.ended:
            self._error = error
            self._wake.set()

    async def next_response(self) -> api.GenerateResponse:
        """Everything that has arrived since the last one. An error is raised only after the tokens before it."""
        while not self._unsent_text and self._reason is None:
            if self._error is not None:
                raise self._error
            self._wake.clear()
            await self._wake.wait()
        response, self._unsent = self._unsent, api.GenerateResponse(index=self.length)
        response.text, self._unsent_text = "".join(self._unsent_text), []
        return response

    def _advance(self, token: int) -> str:
        reason, text = self.request.stop_reasons.get(token), ""
        if reason is None:
            text = self._text.push(self._pieces[token], may_stop=self.length >= self._min_tokens)
            if self._text.matched_stop is not None:
                reason = api.FINISH_REASON_STOP
            elif self.length + 1 == self._max_tokens:
                reason = api.FINISH_REASON_LENGTH
        self.length, self._reason = self.length + 1, reason
        return text if reason is None else text + self._text.flush()

    def _finish(self) -> None:
        now = time.monotonic()
        first_token = self._first_token or now
        started = min(max(self.started or now, self._arrived), first_token)
        spans = {"queue": started - self._arrived, "prefill": first_token - started, "decode": now - first_token}
        finish = api.Finish(
            reason=self._reason,
            matched_stop=self._text.matched_stop,
            usage=api.Usage(prompt_tokens=len(self.request.submit.prompt), output_tokens=self.length),
            timings={name: timedelta(seconds=span) for name, span in spans.items()} | {"preemptions": self.preemptions},
        )
        self._unsent.finish.CopyFrom(finish)
