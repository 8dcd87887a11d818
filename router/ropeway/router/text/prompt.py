"""Text and chats to token ids, as transformers would do it, without importing torch."""

from ropeway.protos import inference_pb2 as api
from ropeway.router.errors import InvalidRequest
from ropeway.router.text.chat import ChatRenderer, characters_in
from ropeway.router.text.control_tokens import ControlTokens, Mask
from ropeway.router.text.image_places import ImagePlaces, ImageTokens
from ropeway.router.text.model_folder import ModelFolder
from ropeway.router.text.overflow import overflow
from ropeway.router.text.prompt_choices import PromptChoices
from ropeway.router.text.template_steps import TooManySteps

MAX_CHAT_MESSAGES = 10_000
_CHARACTERS_PER_TOKEN = 16  # Prose has about 4. Text is measured against this before any time goes into tokenizing it.
_CHARACTERS = range(1 << 17, 4 << 20)


class Prompts:
    def __init__(self, model: ModelFolder, tool_format: str | None = None, trust_message_tokens: bool = False) -> None:
        self._tokenizer = model.tokenizer
        self._bos = model.tokenizer.token_to_id(model.special_tokens.get("bos_token", ""))
        template = model.chat_template
        image_tokens = model.image_processor and ImageTokens(model.image_processor, model.tokenizer)
        self.image_tokens = image_tokens if template and image_tokens and image_tokens.are_known else None
        marker = self.image_tokens.marker if self.image_tokens else ""
        self.chats = ChatRenderer(model, template, tool_format, marker) if template and not model.pipeline else None
        self.controls = ControlTokens(model) if template and not trust_message_tokens else None
        # These are the tokens that the tokenizer puts before and after a text.
        sample = model.tokenizer.encode("a")
        added = sample.special_tokens_mask
        start = added.index(0) if 0 in added else len(added)
        self._before: list[int] = sample.ids[:start]
        self._after: list[int] = sample.ids[start + added.count(0) :]

    def encode(
        self,
        request: api.GenerateRequest | api.TokenizeRequest,
        max_tokens: int,
        context_tokens: int | None = None,
        keep: int | None = None,
        choices: PromptChoices | None = None,
        images: ImagePlaces | None = None,
    ) -> list[int]:
        """The ids of a request's `prompt` or `chat`. Text far too long for `max_tokens` is refused unread.

        With `keep`, only so many of the last ids are wanted, and text far before those is left unread.
        A chat's `images` learn their places in the ids.
        """
        field = request.WhichOneof("input")
        if field not in ("prompt", "chat"):
            raise InvalidRequest("is not set: give a prompt or a chat", field="input")
        budget = _TextBudget(field, max_tokens, context_tokens or max_tokens, keep)
        if field == "prompt":
            ids = self._ids(budget.fit(request.prompt))
        else:
            try:
                ids = self._chat(request.chat, budget, choices or PromptChoices(), images)
            except TooManySteps as error:
                raise overflow(str(error), field, budget.context_tokens) from None
        # A template places every special token itself.
        if request.add_special_tokens if request.HasField("add_special_tokens") else field == "prompt":
            # A prompt that begins with its own BOS does not get a second one from the tokenizer.
            doubled_bos = self._before == ids[:1] == [self._bos]
            ids = ([] if doubled_bos else self._before) + ids + self._after
        return images.expanded(ids) if images else ids

    def _ids(self, text: str) -> list[int]:
        # The batch forms release the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _chat(
        self, chat: api.Chat, budget: "_TextBudget", choices: PromptChoices, images: ImagePlaces | None
    ) -> list[int]:
        if self.chats is None:
            raise InvalidRequest("is set, but this model has no chat template: send a prompt instead", field="chat")
        if not 1 <= len(chat.messages) <= MAX_CHAT_MESSAGES:
            problem = f"has {len(chat.messages)} entries; it takes 1 to {MAX_CHAT_MESSAGES}"
            if chat.messages:
                raise overflow(problem, "chat.messages", budget.context_tokens)
            raise InvalidRequest(problem, field="chat.messages")
        budget.check(characters_in(chat))
        inputs = self.chats.inputs(chat)
        if images:
            images.put_in_order(inputs.images)

        def fitted(rendered: str) -> str:
            if not images:
                return budget.fit(rendered)
            budget.check(len(rendered))  # None of it is left unread, since every image must be found.
            return images.spelled(rendered)

        try:
            whole = self.chats.render(inputs, choices)
        except InvalidRequest:
            if self.controls is None:
                raise
            # A template may refuse a message that spells its markup, as gpt-oss's does, but masked it is only text.
            mask = Mask(self.controls, repr(inputs))
            masked = fitted(self.chats.render(self.chats.masked(inputs, mask.hide), choices))
            return self.controls.encode(masked, mask)
        text = fitted(whole)
        ids = self._ids(text)
        if self.controls is None:
            return ids
        mask = Mask(self.controls, whole)
        masked_inputs = self.chats.masked(inputs, mask.hide)
        masked = fitted(self.chats.render(masked_inputs, choices)) if mask.used else text
        return ids if self.controls.are_the_templates(ids, masked, mask) else self.controls.encode(masked, mask)


class _TextBudget:
    """How many characters of a request's text may be tokenized."""

    def __init__(self, field: str, max_tokens: int, context_tokens: int, keep: int | None) -> None:
        self.context_tokens = context_tokens
        self._field = field
        self._max_tokens = max_tokens
        self._limit = characters_for(max_tokens)
        # It depends on the request alone, so that every router cuts a text at the same place.
        self._kept = characters_for(keep) if keep else None

    def check(self, characters: int) -> None:
        limit = _CHARACTERS.stop if self._kept and self._kept <= self._limit else self._limit
        if characters > limit:
            problem = f"has {characters} characters; the limit is {limit}, and {self._max_tokens} tokens"
            raise overflow(problem, self._field, self.context_tokens)

    def fit(self, text: str) -> str:
        self.check(len(text))
        return text[-self._kept :] if self._kept else text


def characters_for(tokens: int) -> int:
    """Return how much of a text is read for so many tokens."""
    return min(max(tokens * _CHARACTERS_PER_TOKEN, _CHARACTERS.start), _CHARACTERS.stop)
