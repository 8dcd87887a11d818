"""Serves a request for an answer in any dialect, with one call to `Inference` for each choice."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.catalog import Catalog
from ropeway.router.api.http.body import Body
from ropeway.router.api.http.completions.logprobs import Vocabulary
from ropeway.router.api.http.dialect import Dialect, HttpRequest
from ropeway.router.api.http.failures import renaming
from ropeway.router.api.http.incoming import Incoming
from ropeway.router.api.http.reply import Reply
from ropeway.router.api.inference import Inference
from ropeway.router.errors import InvalidRequest, Overloaded, RequestError
from ropeway.router.monitoring.request_tracker import RequestTracker, drop_tracebacks, hiding_faults
from ropeway.router.requests.call import Call
from ropeway.router.requests.model_text import ModelText
from ropeway.router.requests.pin import Pin


@dataclass(frozen=True)
class CompletionContext:
    """What the handlers of all requests share."""

    catalog: Catalog
    tracker: RequestTracker


class CompletionHandler:
    """Serves one HTTP request. Each choice is a call, and starts the next once it has its place in the queue.

    So a request takes one tokenizer thread at most. Only its first choice is refused for lack of room. The others
    wait, since the room may be filled by the same request's earlier choices.
    """

    # These are set once the body has been read.
    _asked: HttpRequest
    _inference: Inference
    _model: api.GetModelInfoResponse
    _adapter: str
    _text: ModelText
    _reply: Reply

    def __init__(self, context: CompletionContext, incoming: Incoming, body: Body, dialect: Dialect[Any]) -> None:
        self._context = context
        self._incoming = incoming
        self._body = body
        self._dialect = dialect
        self._id = incoming.id
        self._keep_alive: asyncio.Task[None] | None = None
        self._tasks = asyncio.TaskGroup()
        self._choices_begun = 1
        self._pin = Pin()
        self._choice_ended = asyncio.Event()
        self._last_token_at = time.monotonic()

    async def run(self) -> web.StreamResponse:
        """Send the answer. An error is raised if no status has been sent yet, and ends the stream otherwise."""
        try:
            await self._generate_all()
        except ExceptionGroup as failures:
            for each in failures.exceptions:
                if isinstance(each, RequestError):
                    drop_tracebacks(each)
            error = failures.exceptions[0]
            status_sent = hasattr(self, "_reply") and self._reply.response.prepared
            if not (status_sent and isinstance(error, RequestError)):
                raise error from None
            await self._reply.fail(error)
        else:
            with hiding_faults(self._id):
                await self._reply.finish()
        return self._reply.response

    async def _generate_all(self) -> None:
        try:
            async with self._tasks:
                with self._call(self._id) as call:  # This authenticates, so no stranger's body is read.
                    await self._read_body(call)
                    await self._generate(0, call, ())
        finally:
            if self._keep_alive:
                self._keep_alive.cancel()

    def _call(self, request_id: str) -> AbstractContextManager[Call]:
        incoming = self._incoming
        tracker = self._context.tracker
        return tracker.call(incoming.path, incoming.headers, request_id=request_id, certified=incoming.certified)

    async def _read_body(self, call: Call) -> None:
        self._asked = await self._body.read(self._dialect.read, self._dialect.input_name, call.tenant)
        self._incoming.response_headers.update(self._asked.headers)
        self._inference, self._adapter = self._context.catalog.route(self._asked.model, self._body)
        call.model = self._inference.name
        self._text = await self._inference.text_of(self._adapter, call.tenant)
        self._model = self._inference.info(text=self._text)
        if self._adapter:
            self._model.model = self._asked.model
        vocabulary = Vocabulary(self._text.pieces, self._text.model.tokenizer.id_to_token)
        answer = self._dialect.answer(vocabulary, self._asked, self._incoming.answer_id, self._model)
        self._reply = Reply(self._incoming, self._asked.stream, answer)
        if self._asked.stream and (seconds := self._inference.settings.stream_keep_alive):
            self._keep_alive = asyncio.create_task(self._reply.keep_alive(seconds))

    async def _generate(self, index: int, call: Call, last_prompt: Sequence[int]) -> None:
        """Run one choice to its end. `last_prompt` holds the token ids of the previous choice's prompt."""

        def start_next() -> None:
            if call.stream:
                self._reply.name_unenforced(call.stream.request.unenforced)
            if index % self._asked.n == 0:
                self._body.queued(len(call.prompt))
            if index + 1 == self._asked.choices:
                self._reply.release()
            elif index + 1 == self._choices_begun:  # A choice that is retried must not start the next twice.
                self._choices_begun += 1
                self._tasks.create_task(self._generate_later_choice(index + 1, call.prompt))

        def write(response: api.GenerateResponse) -> Awaitable[None]:
            self._last_token_at = time.monotonic()
            return self._reply.write(index, call, response)

        request = self._asked.request(index, last_prompt, self._model.reasons)
        request.speculate = self._incoming.speculate
        request.adapter = self._adapter
        call.pin = self._pin
        call.text = self._text  # The choices share their prompt's ids, so all must have one tokenizer.
        # A write raises ConnectionError if the caller has just left.
        with renaming(self._asked.parameters(index)), suppress(ConnectionError):
            while True:
                try:
                    await self._inference.generate(request, call, write, start_next)
                    break
                except InvalidRequest as error:
                    if not self._asked.may_lower_max_tokens(request, error):
                        raise
                    request.stopping.ClearField("max_tokens")  # The answer may then take all the room that there is.
                except Overloaded as error:
                    seconds_left = self._last_token_at + self._inference.settings.queue_timeout - time.monotonic()
                    if index == 0 or call.started or seconds_left <= 0:
                        raise
                    await self._wait_for_room(min(error.retry_after, seconds_left))
        self._choice_ended.set()

    async def _generate_later_choice(self, index: int, last_prompt: Sequence[int]) -> None:
        with self._call(f"{self._id}-{index}") as call, self._inference.later_choice(call):
            await self._generate(index, call, last_prompt)

    async def _wait_for_room(self, seconds: float) -> None:
        """Wait until another choice ends, or for `seconds`. The earlier choices may stream meanwhile."""
        self._reply.release()
        self._choice_ended.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._choice_ended.wait()
