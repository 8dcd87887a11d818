"""One live request: tokens come in from a worker, and responses go out as fast as the caller takes them."""

import time
from collections.abc import Callable, Mapping
from datetime import timedelta

from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.router.errors import InternalError, InvalidRequest, Overloaded, RequestError
from ropeway.router.parsing.answer import PlainAnswer
from ropeway.router.requests.validation import ValidRequest

MAX_UNSENT_TOKENS = 8192


class Stream:
    """A request's output. The dispatcher pushes tokens in, and the sender takes responses out.

    Tokens are detokenized together when a response is taken, unless stop strings need their text sooner.
    """

    def __init__(self, request_id: str, request: ValidRequest, pieces: Mapping[int, bytes], arrived: float) -> None:
        self.request = request
        self.output: list[int] = []  # Resumed tokens included.
        self.ended = False
        # The dispatcher fills in these four.
        self.started: float | None = None  # When a worker first gave it a slot.
        self.cached_tokens = 0
        self.preemptions = 0
        self.moves: list[tuple[float, str]] = []  # When it left a worker that was running it, and that one's address.
        self._arrived = arrived
        self._first_token_at = 0.0
        self._answer = request.answer or PlainAnswer(pieces, request.stops)
        self._text = self._answer.text
        self._min_tokens = request.submit.min_tokens
        self._max_tokens = request.submit.max_tokens
        self._reason: api.FinishReason | None = None
        self._error: RequestError | None = None
        self._on_ready: Callable[[], None] | None = None
        self._decoded = 0  # How many of the output tokens have been detokenized.
        self._unsent_logprobs: list[link_pb2.Logprobs] = []
        self._unsent = api.GenerateResponse(request_id=request_id, seed=request.submit.seed)
        self._unsent.unenforced_keywords.extend(request.unenforced)
        if request.submit.output:
            self._replay(list(request.submit.output))
        self._sent = len(self.output)  # How many of them the caller has been given.

    @property
    def prefill_tokens(self) -> int:
        """How many tokens a worker would have to compute to go on from here."""
        return len(self.request.submit.prompt) + len(self.output)

    @property
    def ended_by_its_tokens(self) -> bool:
        """Whether a stop token or max_tokens ended it. A worker sees those for itself, and so needs no cancel."""
        return self._reason is not None and self._text.matched_stop is None

    def push(self, index: int, token: int, logprobs: link_pb2.Logprobs | None) -> None:
        """Add the output's next token, and end the stream if that token completes it."""
        if index != len(self.output):
            raise InternalError(f"token {index} arrived in place of token {len(self.output)}")
        if index - self._sent >= MAX_UNSENT_TOKENS:
            message = f"the caller fell {MAX_UNSENT_TOKENS} tokens behind in reading the stream"
            self.fail(Overloaded(message, reason="slow_reader"))
            return
        self._first_token_at = self._first_token_at or time.monotonic()
        self.output.append(token)
        if logprobs is not None:
            self._unsent_logprobs.append(logprobs)
        if self.request.stops or token in self.request.stop_reasons or index + 1 == self._max_tokens:
            self._end_if_done()
        if self._on_ready:
            self._notify()

    def shorten(self, max_tokens: int) -> None:
        """Lower max_tokens to what a smaller worker has room for. If the output is that long already, it ends."""
        self.request.submit.max_tokens = self._max_tokens = max_tokens
        if len(self.output) >= max_tokens:
            self._decode(len(self.output))
            self._finish(api.FINISH_REASON_LENGTH)
            self._notify()

    def fail(self, error: RequestError) -> None:
        if not self.ended:
            self.ended = True
            self._error = error
            self._notify()

    def when_ready(self, callback: Callable[[], None]) -> None:
        """Call back, once, as soon as `take_response` has something."""
        self._on_ready = callback
        if self._sent < len(self.output) or self.ended:
            self._notify()

    def take_response(self) -> api.GenerateResponse:
        """Return all that has arrived since the last response. An error is raised only after the tokens before it."""
        if self._error is not None and self._sent == len(self.output):
            raise self._error
        if self._reason is None:
            self._decode(len(self.output))
        response = self._unsent
        response.index = self._sent
        self._answer.write_to(response)
        response.token_ids.extend(self.output[self._sent :])
        for each in self._unsent_logprobs:
            top = zip(each.top_ids, each.top_logprobs, strict=True)
            response.logprobs.add(logprob=each.logprob, top=[{"token_id": t, "logprob": p} for t, p in top])
        self._sent = len(self.output)
        self._unsent = api.GenerateResponse()
        self._unsent_logprobs = []
        return response

    def _notify(self) -> None:
        if callback := self._on_ready:
            self._on_ready = None
            callback()

    def _replay(self, tokens: list[int]) -> None:
        """Rebuild the state that the stream had after `tokens`, for a caller that resumes an answer."""
        self.output = tokens
        # Stop strings do not count within min_tokens, so that part is decoded apart. So is the last token, which
        # alone may end the stream.
        self._decode(min(self._min_tokens, len(tokens) - 1))
        self._decode(len(tokens) - 1)
        if self._text.matched_stop or not self.request.stop_reasons.keys().isdisjoint(tokens[:-1]):
            raise InvalidRequest("goes on past a stop, where the output would have ended", field="resume_token_ids")
        self._end_if_done()
        self._answer.write_to(api.GenerateResponse())  # The caller already has it.

    def _decode(self, end: int) -> None:
        """Detokenize the output up to index `end`, looking for stop strings."""
        self._answer.push(self.output[self._decoded : end], end > self._min_tokens)
        self._decoded = end

    def _end_if_done(self) -> None:
        reason = self.request.stop_reasons.get(self.output[-1])
        self._decode(len(self.output) if reason is None else len(self.output) - 1)  # A stop token has no text.
        if self._text.matched_stop is not None:
            reason = api.FINISH_REASON_STOP
        elif reason is None and len(self.output) == self._max_tokens:
            reason = api.FINISH_REASON_LENGTH
        if reason is not None:
            self._finish(reason)

    def _finish(self, reason: api.FinishReason) -> None:
        """End the stream, and put the finish reason, the usage and the timings into the last response."""
        self.ended = True
        self._reason = self._answer.end(reason)
        now = time.monotonic()
        first_token = self._first_token_at or now
        started = min(max(self.started or now, self._arrived), first_token)
        spans = {"queue": started - self._arrived, "prefill": first_token - started, "decode": now - first_token}
        timings = {name: timedelta(seconds=span) for name, span in spans.items()}
        prompt_tokens = len(self.request.submit.prompt)
        finish = api.Finish(
            reason=self._reason,
            matched_stop=self._text.matched_stop,
            usage=api.Usage(
                prompt_tokens=prompt_tokens,
                cached_prompt_tokens=min(self.cached_tokens, prompt_tokens),
                output_tokens=len(self.output),
                reasoning_tokens=self._answer.reasoning_tokens,
                image_tokens=sum(self.request.image_tokens),
            ),
            timings=timings | {"preemptions": self.preemptions, "migrations": len(self.moves)},
        )
        self._unsent.finish.CopyFrom(finish)
