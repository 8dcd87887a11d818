"""Checks a request once, into a form that holds no bad value and no default."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ropeway.fairness.queue import HIGH, LOW, NORMAL
from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.protos.errors import StartupError
from ropeway.router.errors import InvalidRequest
from ropeway.router.parsing.answer import Answer
from ropeway.router.requests.answer_form import AnswerForms
from ropeway.router.text.image_places import ImagePlaces
from ropeway.router.text.model_folder import ModelFolder
from ropeway.router.text.overflow import overflow
from ropeway.router.text.prompt import Prompts
from ropeway.router.text.prompt_choices import PromptChoices, local_seconds

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIAS = 100.0
MAX_SALT_CHARACTERS = 1024
# Below either of these, sampling is greedy.
_MIN_TEMPERATURE = 1e-5
_MIN_TOP_P = 1e-7

# Each numeric field of Sampling: the value that has no effect, the lowest and the highest.
_NUMBERS: dict[str, tuple[float, float, float]] = {
    "temperature": (1, 0, 100),
    "top_p": (1, 0, 1),
    "top_k": (0, 0, 2**32 - 1),
    "min_p": (0, 0, 1),
    "repetition_penalty": (1, 1 / 128, 128),
    "presence_penalty": (0, -2, 2),
    "frequency_penalty": (0, -2, 2),
}


@dataclass(frozen=True)
class Limits:
    """The most tokens that a request may have, and the number of token ids."""

    input_tokens: int
    output_tokens: int
    context_tokens: int
    vocab_size: int
    image_tokens: int = 0  # Of one image. It is 0 if no worker has a vision tower.


@dataclass(frozen=True)
class ValidRequest:
    """A request in the form that a worker takes, with what the router needs to see where its output ends."""

    submit: link_pb2.Submit  # It lacks only what the dispatcher adds for each attempt.
    stops: tuple[str, ...]
    stop_reasons: dict[int, api.FinishReason]  # The finish reason for each token id that ends the output.
    answer: Answer | None = None  # It parses the output, unless that is plain text.
    vocabulary: link_pb2.ToWorker | None = None  # With a grammar, the frame that a worker must have been sent.
    scoring: api.Scoring | None = None  # What the caller asked for. `submit` has what is left for a worker to do.
    scores_only: bool = False  # The caller asked for no tokens.
    fingerprint_suffix: str = ""  # What was chosen for the prompt, for a caller that resumes to bring back.
    adapter: str = ""  # Its name. `submit` has the digest of its version.
    adapter_text: str | None = None  # The digest of that version's own text, from which the prompt was made.
    unenforced: tuple[str, ...] = ()  # The keywords of its tools' schemas that its grammar leaves out.
    image_tokens: tuple[int, ...] = ()  # Those of each image in its prompt.
    pixels: tuple[bytes, ...] = ()  # Those of each crop of its images, which `submit` lacks.


class Validator:
    def __init__(
        self,
        model: ModelFolder,
        prompts: Prompts,
        separate_reasoning: bool = True,
        clock: Callable[[], float] = local_seconds,
    ) -> None:
        self._clock = clock
        self._prompts = prompts
        self._tokenizer = model.tokenizer
        self._forms = AnswerForms(model, prompts.chats, separate_reasoning)
        self._eos_ids = model.eos_ids
        self._positions = model.positions or 0
        self._defaults = {name: neutral for name, (neutral, _, _) in _NUMBERS.items()} | model.sampling_defaults
        self._defaults["top_k"] = max(0, self._defaults["top_k"])  # Some checkpoints spell "no limit" as -1.
        try:
            self._sampling(api.Sampling())
        except InvalidRequest as error:
            raise StartupError(f"generation_config.json: {error}") from error

    def validate(self, request: api.GenerateRequest, limits: Limits, images: ImagePlaces | None = None) -> ValidRequest:
        """Check and tokenize a request. Cheap checks come first, so a request that fails one costs no tokenizing."""
        sampling = request.sampling
        stopping = request.stopping
        resumed = request.resume_token_ids
        numbers = self._sampling(sampling)
        stops = _stops(stopping)
        _check_ids("stopping.stop_token_ids", stopping.stop_token_ids, MAX_STOP_TOKEN_IDS, limits)
        _check_ids("sampling.logit_bias", sampling.logit_bias, limits.vocab_size, limits)
        for token, bias in sampling.logit_bias.items():
            _check_range(f"sampling.logit_bias[{token}]", bias, -MAX_LOGIT_BIAS, MAX_LOGIT_BIAS)
        _check_range("top_logprobs", request.top_logprobs, 0, MAX_TOP_LOGPROBS)
        if len(request.cache_salt) > MAX_SALT_CHARACTERS:
            problem = f"has {len(request.cache_salt)} characters; the limit is {MAX_SALT_CHARACTERS}"
            raise InvalidRequest(problem, field="cache_salt")

        choices = PromptChoices(request.fingerprint, self._clock)
        prompt = self._prompt(request, limits, choices, images)
        max_tokens = _max_tokens(stopping, len(prompt), limits, least=0 if request.HasField("scoring") else 1)
        if not stopping.HasField("max_tokens"):  # A resumed answer may already be longer than these workers allow.
            max_tokens = max(max_tokens, min(len(resumed), self._positions))
        _check_ids("resume_token_ids", resumed, max_tokens, limits)
        eos_ids = [] if stopping.ignore_eos else [token for token in self._eos_ids if 0 <= token < limits.vocab_size]
        reasons = dict.fromkeys(stopping.stop_token_ids, api.FINISH_REASON_STOP)
        reasons |= dict.fromkeys(eos_ids, api.FINISH_REASON_EOS)
        # A seed of 53 bits survives any JSON parser.
        seed = sampling.seed if sampling.HasField("seed") else secrets.randbits(53)
        submit = link_pb2.Submit(
            prompt=prompt,
            output=resumed,
            max_tokens=max(max_tokens, 1),
            min_tokens=stopping.min_tokens,
            stop_token_ids=list(reasons),
            vocab_size=limits.vocab_size,
            seed=seed,
            logit_bias=sampling.logit_bias,
            top_logprobs=request.top_logprobs if request.HasField("top_logprobs") else None,
            speculate=request.speculate or not request.HasField("speculate"),
            **numbers,
        )
        if images:
            images.add_to(submit)
            choices.image_tokens(limits.image_tokens)  # They were resized by this choice.
        scoring = _apply_scoring(request, submit) if request.HasField("scoring") else None
        reading = self._forms.apply(request, submit, stops)
        vocabulary = self._forms.pieces.vocabulary_frame() if submit.HasField("grammar") else None
        if vocabulary:
            submit.grammar.vocabulary = vocabulary.vocabulary.digest
        return ValidRequest(
            submit,
            stops,
            reasons,
            reading.answer,
            vocabulary,
            scoring,
            max_tokens == 0,
            choices.suffix,
            unenforced=reading.unenforced,
            image_tokens=images.token_counts if images else (),
            pixels=images.pixels if images else (),
        )

    def decode(self, request: api.DetokenizeRequest, limits: Limits) -> str:
        _check_ids("token_ids", request.token_ids, limits.context_tokens, limits)
        ids = list(request.token_ids)
        [text] = self._tokenizer.decode_batch([ids], request.skip_special_tokens)  # The batch form releases the GIL.
        return str(text)

    def _sampling(self, sampling: api.Sampling) -> dict[str, Any]:
        """Return the numeric sampling fields, with the model's defaults for those that are not set."""
        values = {
            name: getattr(sampling, name) if sampling.HasField(name) else self._defaults[name] for name in _NUMBERS
        }
        for name, (_, low, high) in _NUMBERS.items():
            _check_range(f"sampling.{name}", values[name], low, high)
        if values["temperature"] < _MIN_TEMPERATURE or values["top_p"] < _MIN_TOP_P or values["top_k"] == 1:
            values["temperature"] = 0
        return values

    def _prompt(
        self, request: api.GenerateRequest, limits: Limits, choices: PromptChoices, images: ImagePlaces | None
    ) -> Sequence[int]:
        field = request.WhichOneof("input")
        if field is None:
            raise InvalidRequest("is not set: give a prompt, prompt_tokens or a chat", field="input")
        keep = _tokens_to_keep(request, limits, choices)
        ids: Sequence[int]
        if field == "prompt_tokens":
            ids = request.prompt_tokens.ids
        else:
            ids = self._prompts.encode(request, limits.input_tokens, limits.context_tokens, keep, choices, images)
        if keep:
            ids = images.last(ids, keep) if images else ids[-keep:]
        if not ids:
            raise InvalidRequest("has 0 tokens; it needs at least 1", field=field)
        if len(ids) > limits.input_tokens:
            raise overflow(f"has {len(ids)} tokens; the limit is {limits.input_tokens}", field, limits.context_tokens)
        _check_ids(field, ids, limits.input_tokens, limits)
        return ids


def priority_of(request: api.GenerateRequest | api.EmbedRequest | api.RerankRequest) -> int:
    _check_range("priority", request.priority, 0, max(api.Priority.values()))
    return {api.PRIORITY_LOW: LOW, api.PRIORITY_HIGH: HIGH}.get(request.priority, NORMAL)


def _tokens_to_keep(request: api.GenerateRequest, limits: Limits, choices: PromptChoices) -> int | None:
    if not request.HasField("truncate_prompt_tokens"):
        return None
    wanted = request.truncate_prompt_tokens
    if wanted == -1:
        room = limits.context_tokens - max(request.stopping.max_tokens, request.stopping.min_tokens)
        return choices.length(max(min(room, limits.input_tokens), 1))
    if wanted < 1:
        raise InvalidRequest(f"is {wanted}; it takes 1 or more, or -1 for all that fit", field="truncate_prompt_tokens")
    return wanted


def _stops(stopping: api.Stopping) -> tuple[str, ...]:
    if len(stopping.stop) > MAX_STOPS:
        raise InvalidRequest(f"has {len(stopping.stop)} entries; the limit is {MAX_STOPS}", field="stopping.stop")
    for index, stop in enumerate(stopping.stop):
        if not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
            problem = f"has {len(stop)} characters; it takes 1 to {MAX_STOP_CHARACTERS}"
            raise InvalidRequest(problem, field=f"stopping.stop[{index}]")
    return tuple(stopping.stop)


def _apply_scoring(request: api.GenerateRequest, submit: link_pb2.Submit) -> api.Scoring | None:
    """Ask the worker for the scores, and return what the caller is owed. One that resumes already has them."""
    scoring = request.scoring
    _check_range("scoring.top_logprobs", scoring.top_logprobs, 0, MAX_TOP_LOGPROBS)
    _check_range("scoring.start", scoring.start, 0, len(submit.prompt) - 1)
    if submit.output:
        return None
    if len(submit.prompt) > 1:  # Nothing predicts the first token.
        submit.scoring.start = max(scoring.start, 1)
        submit.scoring.top_logprobs = scoring.top_logprobs
    return scoring


def _max_tokens(stopping: api.Stopping, prompt_tokens: int, limits: Limits, least: int) -> int:
    room = limits.context_tokens - prompt_tokens
    wanted = stopping.max_tokens if stopping.HasField("max_tokens") else min(room, limits.output_tokens)
    for name, tokens in (("max_tokens", wanted), ("min_tokens", stopping.min_tokens)):
        if tokens > room and room <= limits.output_tokens:  # The error names whichever limit is tighter.
            problem = f"is {tokens}, but a prompt of {prompt_tokens} tokens leaves room for {room}"
            raise overflow(problem, f"stopping.{name}", limits.context_tokens, blames_prompt=prompt_tokens > tokens)
    _check_range("stopping.max_tokens", wanted, least, limits.output_tokens)
    _check_range("stopping.min_tokens", stopping.min_tokens, 0, wanted)
    return wanted


def _check_ids(field: str, ids: Collection[int], max_length: int, limits: Limits) -> None:
    if len(ids) > max_length:
        raise InvalidRequest(f"has {len(ids)} tokens; the limit is {max_length}", field=field)
    highest = max(ids, default=0)
    if highest >= limits.vocab_size:
        raise InvalidRequest(f"holds the token id {highest}; the highest is {limits.vocab_size - 1}", field=field)


def _check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too.
        shown = value if isinstance(value, int) else f"{value:.7g}"
        raise InvalidRequest(f"is {shown}; it takes {low:.10g} to {high:.10g}", field=field)
