"""Serves a request for either front end: admits it, validates it, dispatches it and sends its tokens back."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.protos.errors import StartupError
from ropeway.protos.images import MAX_IMAGES
from ropeway.router.api.adapter_access import AdapterAccess
from ropeway.router.api.adapter_texts import AdapterTexts
from ropeway.router.api.held_bytes import Holding
from ropeway.router.api.image_intake import ImageIntake, messages_with_parts
from ropeway.router.api.intake import Intake, work_size
from ropeway.router.api.pooler import Pooler
from ropeway.router.api.sender import Sender
from ropeway.router.api.status import status_for
from ropeway.router.api.tasks import task_info, task_of, wrong_task
from ropeway.router.api.versions import Versions
from ropeway.router.errors import Unavailable
from ropeway.router.monitoring.request_tracker import RequestTracker
from ropeway.router.processes.board import ModelBoard
from ropeway.router.requests.answer_form import needs_masks
from ropeway.router.requests.call import Call
from ropeway.router.requests.model_text import ModelText
from ropeway.router.requests.pin import Pin
from ropeway.router.requests.pooling_validation import PoolingValidator
from ropeway.router.requests.scored_stream import stream_for
from ropeway.router.requests.stream import Stream
from ropeway.router.requests.validation import Limits, priority_of
from ropeway.router.scheduling.dispatcher import Dispatcher
from ropeway.router.settings import RouterSettings
from ropeway.router.text.fingerprint import Fingerprints
from ropeway.router.text.model_folder import ModelFolder

Write = Callable[[api.GenerateResponse], Awaitable[None]]

_POLL_SECONDS = 0.05


class Inference:
    def __init__(
        self,
        names: tuple[str, ...],
        texts: AdapterTexts,
        settings: RouterSettings,
        dispatcher: Dispatcher,
        tracker: RequestTracker,
        board: ModelBoard | None = None,
    ) -> None:
        model = texts.base.model
        _check_limits(settings, model)
        self.names = dispatcher.fleet.model_names = names
        self.name = names[0]
        self._texts = texts
        self._access = AdapterAccess(dispatcher.fleet, texts, dispatcher.admission.quotas)
        self.settings = settings
        self._dispatcher = dispatcher
        self._tracker = tracker
        self._board = board
        fingerprints = Fingerprints(
            model, settings.tool_format, settings.separate_reasoning, settings.trust_message_tokens
        )
        self._versions = Versions(dispatcher.fleet, fingerprints)
        self.intake = Intake(dispatcher.admission)
        self._images = ImageIntake(self.intake, settings.allow_image_host)
        self.reads_images = texts.base.prompts.image_tokens is not None  # Its workers may still have no tower.
        self._sender = Sender()
        self.later_choices = 0  # A drain waits for these too, though they may not have been admitted yet.
        self.task = dispatcher.fleet.task = task_of(model.pipeline)
        self._pooler: Pooler | None = None
        if model.pipeline:
            dispatcher.fleet.width = model.pipeline.head.width
            validator = PoolingValidator(model, model.pipeline, texts.base.prompts.controls)
            limits_for = partial(self._limits_for, text=texts.base)
            self._pooler = Pooler(validator, dispatcher, self._versions, self.intake, tracker, limits_for)

    @property
    def has_workers(self) -> bool:
        return bool(self._dispatcher.fleet.ready())

    @property
    def serves_adapters(self) -> bool:
        return self._dispatcher.fleet.serves_adapters

    @property
    def takes_any_name(self) -> bool:
        """Whether every name means this model, if it is the router's only one."""
        return not (self.settings.served_model_name or self.serves_adapters)

    def offers(self, adapter: str, tenant: str) -> bool:
        """Return whether the tenant may ask for an adapter of this name.

        The names outlast the workers, so that an outage never hands one to another model's adapter.
        """
        names = self._dispatcher.fleet.adapters if self.has_workers else self._texts.last_names
        return adapter in names and self._access.may_use(adapter, tenant)

    def pooler_for(self, task: api.Task) -> Pooler:
        """Return what embeds or scores, or refuse a task that the model cannot do. One that embeds can do both."""
        if self._pooler is None or self.task not in (task, api.TASK_EMBED):
            raise wrong_task(self.name, self.task, task)
        return self._pooler

    @contextmanager
    def later_choice(self, call: Call) -> Iterator[None]:
        """Mark a call as a second or later choice of an HTTP request that has already been admitted.

        Like a queued request, and unlike a new one, such a call outlasts a drain and a short lack of workers.
        """
        call.is_later_choice = True
        call.model = self.name
        self.later_choices += 1
        try:
            yield
        finally:
            self.later_choices -= 1

    async def generate(
        self,
        request: api.GenerateRequest,
        call: Call,
        write: Write,
        on_queued: Callable[[], None] | None = None,
        size: int = 0,
    ) -> None:
        """Run a request to its end, passing each response to `write`. Cancelling this coroutine stops the work.

        Nothing is written before the first token. `on_queued` is called once the request has its place in the queue.
        A front end that knows a large request's `size` gives it, here and below, since measuring one copies it.
        """
        if self._pooler:
            raise wrong_task(self.name, self.task, api.TASK_GENERATE)
        fleet = self._dispatcher.fleet
        if call.is_later_choice:
            await self._wait_for_a_worker()
        adapter = self._access.named(request.adapter)
        if request.fingerprint:
            call.pin = self._pin_for(request, adapter, call.tenant)
        text = call.text or await self.text_of(adapter, call.tenant, call.pin.adapter)
        limits = self._limits_for(call.pin, text)
        with_parts = messages_with_parts(request.chat)
        images = None

        def validate() -> Stream:
            return stream_for(call.id, text.validator.validate(request, limits, images), text.pieces, call.arrived)

        def track_and_write(response: api.GenerateResponse) -> Awaitable[None]:
            if response.request_id:  # Only the first response has one.
                # A resumed answer that was complete goes to no worker.
                fingerprint = self._versions.public(call.pin) or self._versions.commonest(adapter, digest)
                response.fingerprint = fingerprint + stream.request.fingerprint_suffix
                response.adapter = request.adapter
                response.model = request.model
                response.messages_with_parts = with_parts
            self._tracker.sending(call, response)
            return write(response)

        priority = priority_of(request)
        with (
            self._dispatcher.admitted(call.tenant, priority, call.seconds_left(), call.is_later_choice) as scheduling,
            Holding(self.intake.held, call.tenant) as holding,
            Holding(self._images.held, call.tenant) as pixels,
        ):
            if with_parts:
                size = size or request.ByteSize()
                if call.is_later_choice:  # It has its own copy of the files, which its front end has not counted.
                    holding.grow_to(size)
                images = await self._images.read(request, text, limits, scheduling.salted(request.cache_salt), pixels)
                size += pixels.size  # Small files can stand for many tokens, which are work for a thread.
            if needs_masks(request):
                stream = await self.intake.grammar_threads.run(validate, scheduling)
                holding.grow_to(len(stream.request.submit.grammar.source))
            else:
                stream = await self.intake.run(validate, work_size(request, size), scheduling)
            call.stream = stream
            # The workers may have changed meanwhile.
            digest = self._access.version_with(text, adapter, call.tenant)
            if adapter:
                stream.request = replace(stream.request, adapter=adapter, adapter_text=fleet.texts.get(digest))
                stream.request.submit.adapter = digest
            stream.request.submit.traceparent = self._tracker.traceparent(call)
            with self._dispatcher.running(stream, scheduling.salted(request.cache_salt), call.pin):
                if on_queued and not stream.ended:
                    on_queued()
                await self._sender.send(stream, track_and_write)

    async def text_of(self, adapter: str, tenant: str, digest: str = "") -> ModelText:
        """Return the text of an adapter or of the base model. A wait for a new one counts as a live request.

        `digest` is that of the version of the adapter to prefer.
        """
        adapter = self._access.named(adapter)
        if text := self._access.text_if_read(adapter, digest, tenant):
            return text
        deadline = time.monotonic() + self.settings.queue_timeout
        with self.intake.counted(tenant):
            while time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
                if text := self._access.text_if_read(adapter, digest, tenant):
                    return text
        raise Unavailable(f"the tokenizer of the adapter {adapter} was not read within --queue-timeout")

    async def tokenize(self, request: api.TokenizeRequest, text: ModelText, tenant: str, size: int = 0) -> list[int]:
        """It counts against the tenant's concurrency, and its tokens against the tenant's rate."""
        limits = self._limits(self._ready_workers(), text)
        keep = request.last_tokens
        encode = partial(text.prompts.encode, request, limits.input_tokens, limits.context_tokens, keep)
        with self.intake.counted(tenant) as scheduling, Holding(self._images.held, tenant) as pixels:
            if messages_with_parts(request.chat):
                encode = partial(encode, images=await self._images.read(request, text, limits, scheduling, pixels))
            ids = await self.intake.run(encode, work_size(request, size), scheduling)
            self._dispatcher.admission.charge(scheduling, len(ids), time.monotonic())
        return ids[-keep:]

    async def detokenize(self, request: api.DetokenizeRequest, tenant: str, size: int = 0) -> api.DetokenizeResponse:
        """Return the text, and each token's bytes. It counts against the tenant's quotas as `tokenize` does."""
        text = await self.text_of(request.adapter, tenant)
        limits = self._limits(self._ready_workers(), text)

        def decode() -> api.DetokenizeResponse:
            decoded = text.validator.decode(request, limits)
            return api.DetokenizeResponse(text=decoded, token_bytes=[text.pieces[token] for token in request.token_ids])

        with self.intake.counted(tenant) as scheduling:
            response = await self.intake.run(decode, size or request.ByteSize(), scheduling)
            self._dispatcher.admission.charge(scheduling, len(request.token_ids), time.monotonic())
        return response

    def info(self, tenant: str | None = None, text: ModelText | None = None) -> api.GetModelInfoResponse:
        """Describe the model, with the adapters that `tenant` may use.

        With no worker there is no fingerprint, and only the model and the flags set limits. `text` is an adapter's.
        """
        workers = self._dispatcher.fleet.welcomes()
        text = text or self._texts.base
        limits = self._limits(workers, text)
        chats = text.prompts.chats
        return api.GetModelInfoResponse(
            model=self.name,
            served_model_names=self.settings.served_model_name,
            fingerprint=self._versions.commonest(),
            exact=bool(workers) and all(each.exact for each in workers),
            max_input_tokens=limits.input_tokens,
            max_output_tokens=limits.output_tokens,
            max_context_tokens=limits.context_tokens,
            ready_workers=len(workers),
            has_chat_template=chats is not None,
            tool_format=chats.tool_format.name if chats and chats.tool_format else "",
            reasons=bool(chats and chats.reasoning_tags),
            max_images=MAX_IMAGES if text.prompts.image_tokens and (limits.image_tokens or not workers) else 0,
            adapters=[] if tenant is None else self._adapters_of(tenant),
            serves_adapters=self.serves_adapters,
            **task_info(text.model.pipeline),
        )

    def status(self, tenant: str) -> api.GetStatusResponse:
        return status_for(tenant, self._dispatcher, self._texts, self._versions, self._board)

    def _adapters_of(self, tenant: str) -> list[api.AdapterInfo]:
        served = self._access.served_to(tenant)
        return [api.AdapterInfo(name=name, fingerprint=self._versions.commonest(name, served[name])) for name in served]

    def _pin_for(self, request: api.GenerateRequest, adapter: str, tenant: str) -> Pin:
        digests = self._access.digests(adapter, tenant)
        if pin := self._versions.pin_for(request.fingerprint, adapter, digests, bool(request.resume_token_ids)):
            return pin
        self._ready_workers()
        what = f"adapter, {adapter}" if adapter else f"model, {self.name}"
        raise Unavailable(f"this router's {what}, has another fingerprint than the request's")

    async def _wait_for_a_worker(self) -> None:
        deadline = time.monotonic() + self.settings.failover_timeout
        while not self._dispatcher.fleet.ready() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    def _ready_workers(self) -> list[link_pb2.Welcome]:
        workers = self._dispatcher.fleet.welcomes()
        if not workers:
            raise Unavailable("no worker is ready")
        return workers

    def _limits_for(self, pin: Pin, text: ModelText) -> Limits:
        return self._limits(self._versions.welcomes_for(pin) or self._ready_workers(), text)

    def _limits(self, workers: list[link_pb2.Welcome], text: ModelText) -> Limits:
        """Return the tightest limits of the flags, the model and the workers, so a valid request runs on any worker."""
        settings = self.settings
        model = text.model
        bounds = [settings.max_context_tokens, model.positions, *(worker.max_context_tokens for worker in workers)]
        context = min(filter(None, bounds), default=1)
        return Limits(
            input_tokens=min(settings.max_input_tokens or context, context if model.pipeline else context - 1),
            output_tokens=0 if model.pipeline else min(settings.max_output_tokens or context, context - 1),
            context_tokens=context,
            vocab_size=min([model.vocab_size, *(text.rows or worker.vocab_size for worker in workers)]),
            image_tokens=min(filter(None, (worker.max_image_tokens for worker in workers)), default=0),
        )


def _check_limits(settings: RouterSettings, model: ModelFolder) -> None:
    for name in ("max_context_tokens", "max_input_tokens", "max_output_tokens"):
        limit = getattr(settings, name)
        if model.positions and limit and limit > model.positions:
            flag = "--" + name.replace("_", "-")
            raise StartupError(f"{flag} is {limit}, but the model has {model.positions} positions")
