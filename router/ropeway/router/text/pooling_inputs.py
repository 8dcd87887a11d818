"""Turns texts and pairs of texts into the tokens that sentence-transformers would give a model that embeds or scores.

A tokenizer's own truncation is a setting that all threads would share, so ids are cut and laid out here.
"""

import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tokenizers import Tokenizer

from ropeway.protos.errors import StartupError
from ropeway.protos.pipeline import Template
from ropeway.router.errors import InvalidRequest
from ropeway.router.text.chat_template import compile_template
from ropeway.router.text.control_tokens import ControlTokens, Mask
from ropeway.router.text.model_folder import ModelFolder

Texts = tuple[str, ...]  # One input: a text, or a query and a document.


class Prompt(NamedTuple):
    """One of a model's named prompts, or none."""

    name: str = ""
    text: str = ""


@dataclass(frozen=True)
class Cut:
    """How to truncate an input that has more than `max_tokens`."""

    max_tokens: int
    keep_end: bool

    def apply(self, ids: list[int], length: int) -> list[int]:
        return ids[max(len(ids) - length, 0) :] if self.keep_end else ids[:length]


class Tokens(NamedTuple):
    ids: list[int]
    first_segment: int | None = None  # How many have token type 0, unless all have.


class InputEncoder(Protocol):
    def encode(self, inputs: Sequence[Texts], prompt: Prompt, cut: Cut | None) -> list[Tokens]:
        """Tokenize inputs of one kind. A cut keeps the special tokens, even if they alone are too many."""

    def prompt_tokens(self, prompt: Prompt) -> int:
        """Return how many of an input's first tokens count as its prompt, for a model that does not pool those."""


class PlainInputs:
    """Puts the prompt before the first text, and the tokenizer's special tokens around the texts."""

    def __init__(self, model: ModelFolder) -> None:
        self._tokenizer = model.tokenizer
        self._layouts = {count: _Layout(model, count) for count in (1, 2)}
        added = model.tokenizer.get_added_tokens_decoder()
        self._special_ids = {index for index, token in added.items() if token.special}

    def encode(self, inputs: Sequence[Texts], prompt: Prompt, cut: Cut | None) -> list[Tokens]:
        prompted = [(prompt.text + first, *rest) for first, *rest in inputs]
        distinct = list(dict.fromkeys(itertools.chain.from_iterable(prompted)))  # Pairs mostly share their query.
        ids_of = dict(zip(distinct, _ids(self._tokenizer, distinct), strict=True))
        return [self._layouts[len(texts)].fill([ids_of[text] for text in texts], cut) for texts in prompted]

    def prompt_tokens(self, prompt: Prompt) -> int:
        if not prompt.text:
            return 0
        ids = self.encode([("",)], prompt, None)[0].ids
        return len(ids) - 1 if ids and ids[-1] in self._special_ids else len(ids)


class _Layout:
    """The special tokens that a tokenizer puts around one text or two, as a sample shows them."""

    def __init__(self, model: ModelFolder, texts: int) -> None:
        sample = model.tokenizer.encode(*["a"] * texts)
        self._around: list[list[int]] = [[] for _ in range(texts + 1)]  # Before each text, and after the last.
        self._specials = sum(sample.special_tokens_mask)
        self._leading_of_type_0 = 0  # Those before the second text.
        self._has_types = texts == 2 and model.token_types and 1 in sample.type_ids
        passed = 0
        for token, text, kind in zip(sample.ids, sample.sequence_ids, sample.type_ids, strict=True):
            if text is None:
                self._around[passed].append(token)
                self._leading_of_type_0 += passed < 2 and kind == 0
            else:
                passed = text + 1

    def fill(self, texts: list[list[int]], cut: Cut | None) -> Tokens:
        if cut:
            lengths = _longest_first([len(each) for each in texts], max(cut.max_tokens - self._specials, 0))
            texts = [cut.apply(each, length) for each, length in zip(texts, lengths, strict=True)]
        ids = list(self._around[0])
        for text, after in zip(texts, self._around[1:], strict=True):
            ids += text
            ids += after
        return Tokens(ids, self._leading_of_type_0 + len(texts[0]) if self._has_types else None)


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """Share the room as the tokenizers library does: the shorter text keeps up to half, and the other gets the rest."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


class TemplatedInputs:
    """Renders each input with the chat template. With `controls`, a caller's text never becomes a control token."""

    def __init__(self, model: ModelFolder, template: Template, controls: ControlTokens | None) -> None:
        if not model.chat_template:
            raise StartupError("the model's inputs go through a chat template, but its folder has none")
        self._tokenizer = model.tokenizer
        self._template = compile_template(model.chat_template)
        self._structured = template.structured
        self._controls = controls
        defaults = {"add_generation_prompt": False, "tools": None, "documents": None, "strftime_now": time.strftime}
        self._variables: dict[str, Any] = model.special_tokens | defaults | template.variables
        if model.pipeline and model.pipeline.task == "score":
            self._check_takes_pairs()

    def encode(self, inputs: Sequence[Texts], prompt: Prompt, cut: Cut | None) -> list[Tokens]:
        rendered = [self._render(texts, prompt) for texts in inputs]
        encoded = _ids(self._tokenizer, rendered)
        if self._controls:
            each = zip(inputs, rendered, encoded, strict=True)
            encoded = [self._guarded(self._controls, texts, prompt, whole, ids) for texts, whole, ids in each]
        if cut and max(map(len, encoded)) > cut.max_tokens:
            self._check_room(
                [texts for texts, ids in zip(inputs, encoded, strict=True) if len(ids) > cut.max_tokens], prompt, cut
            )
            suffix = self._suffix(len(inputs[0]), prompt)
            encoded = [_cut_before(suffix, ids, cut) for ids in encoded]
        return [Tokens(ids) for ids in encoded]

    def prompt_tokens(self, prompt: Prompt) -> int:
        return 0

    def _check_takes_pairs(self) -> None:
        """A template for chats skips roles that it does not know, and every document would then get the same score."""
        with suppress(InvalidRequest):  # One that raises an error tells each caller why.
            if len({self._render(pair, Prompt()) for pair in (("a", "a"), ("a", "b"), ("b", "a"))}) < 3:
                raise StartupError(
                    "the model's chat template leaves out the query or the document. "
                    "Give --chat-template a template for messages with the roles query and document"
                )

    def _check_room(self, inputs: Sequence[Texts], prompt: Prompt, cut: Cut) -> None:
        """Refuse a cut that would keep nothing of an input's last text, since all would then get the same result."""
        before_last = {("",) * (len(texts) - 1) if cut.keep_end else texts[:-1] for texts in inputs}
        taken = max(map(len, _ids(self._tokenizer, [self._render((*each, ""), prompt) for each in before_last])))
        if taken >= cut.max_tokens:
            raise InvalidRequest(
                f"truncating to {cut.max_tokens} tokens would keep none of the text, "
                f"since the model's template and any query take {taken}"
            )

    def _guarded(self, controls: ControlTokens, texts: Texts, prompt: Prompt, whole: str, ids: list[int]) -> list[int]:
        mask = Mask(controls, whole)
        hidden = tuple(map(mask.hide, texts))
        masked = self._render(hidden, prompt) if mask.used else whole
        return ids if controls.are_the_templates(ids, masked, mask) else controls.encode(masked, mask)

    def _suffix(self, count: int, prompt: Prompt) -> list[int]:
        """Return the tokens that follow the last text. They are what two different inputs both end with."""
        one, other = _ids(self._tokenizer, [self._render((filler,) * count, prompt) for filler in ("0", "1 2 3 4")])
        backwards = enumerate(zip(reversed(one), reversed(other), strict=False))
        common = next((place for place, (left, right) in backwards if left != right), 0)
        return one[len(one) - common :]

    def _render(self, texts: Texts, prompt: Prompt) -> str:
        roles = ("user",) if len(texts) == 1 else ("query", "document")
        contents = [("system", prompt.text)] if prompt.text else []
        contents += zip(roles, texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._structured else text}
            for role, text in contents
        ]
        task = {"task": prompt.name} if len(texts) == 1 and prompt.name in ("query", "document") else {}
        try:
            return self._template.render(task | self._variables | {"messages": messages})
        except Exception as error:  # A template is a program, and a text that it does not expect can raise anything.
            raise InvalidRequest(f"an input does not fit the model's template: {str(error)[:300]}") from error


def _cut_before(suffix: list[int], ids: list[int], cut: Cut) -> list[int]:
    if len(ids) <= cut.max_tokens:
        return ids
    return cut.apply(ids, cut.max_tokens)[: cut.max_tokens - len(suffix)] + suffix


def shortened(tokenizer: Tokenizer, texts: Sequence[str], max_tokens: int) -> list[str]:
    """Return each text up to the end of its first `max_tokens` tokens."""
    encodings = tokenizer.encode_batch(list(texts), add_special_tokens=False)
    return [
        text[: encoding.token_to_chars(max_tokens - 1)[1]] if len(encoding) > max_tokens else text
        for text, encoding in zip(texts, encodings, strict=True)
    ]


def _ids(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
