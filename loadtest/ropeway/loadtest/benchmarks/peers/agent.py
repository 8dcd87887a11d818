"""The `agent` cell: chats on real text that share a long system prompt, and grow by each server's own answers."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, cycle, islice, pairwise
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from ropeway.loadtest.answer import Answer
from ropeway.loadtest.drivers import Driver, Request
from ropeway.loadtest.drivers.credentials import read_credentials
from ropeway.loadtest.drivers.http import connect_http
from ropeway.loadtest.records import Record
from ropeway.loadtest.target import TargetError
from ropeway.loadtest.workload import Row, WorkloadError

_TIMEOUT_SECONDS = 3600
# A small model repeats itself if it is asked the same thing twice, or must go on when it has finished. That would
# flatter speculation, so the turns' requests differ, and each calls for a long answer.
_REQUESTS = [
    "Explain this passage in detail, in several paragraphs.",
    "Write five exam questions about this new passage, each with its answer.",
    "Write a letter to a friend about what this new passage taught you.",
    "List ten mistakes that a reader of this new passage could make.",
    "Write a long review of how clearly this new passage is written.",
]


@dataclass(frozen=True)
class Script:
    """One round's text. Each round has its own text and tenant, so none gains from an earlier cache or answer."""

    tenant: str
    system: str
    conversations: list[list[str]]  # What the user says in each turn.
    output_tokens: int


@dataclass(frozen=True)
class Agent:
    """The lengths of a round, in which each client holds one conversation."""

    clients: int
    turns: int
    system_tokens: int
    turn_tokens: int  # What the user adds.
    output_tokens: int

    @property
    def longest_context(self) -> int:
        """A turn has room for its request and for the chat template's tokens."""
        return self.system_tokens + self.turns * (self.turn_tokens + self.output_tokens + 64)

    def scripts(self, text: str, tokenizer: Tokenizer, rounds: int) -> list[Script]:
        endings = [f"\n\n{request}" for request in islice(cycle(_REQUESTS), self.turns)]
        passages = [max(1, self.turn_tokens - len(tokenizer.encode(end, add_special_tokens=False))) for end in endings]
        lengths = [self.system_tokens, *passages * self.clients]
        pieces = _cut(text, tokenizer, lengths * rounds)
        scripts = []
        for number in range(rounds):
            system = next(pieces)
            conversations = [[next(pieces) + ending for ending in endings] for _ in range(self.clients)]
            scripts.append(Script(f"round-{number + 1}", system, conversations, self.output_tokens))
        return scripts


def read_text(path: Path | None) -> str:
    """Read the file, or else Python's language reference. A paragraph that comes again is left out."""
    try:
        text = path.read_text(encoding="utf-8") if path else "\n\n".join(topics.values())
    except UnicodeDecodeError:
        raise WorkloadError(f"{path} is not UTF-8; save the file as that") from None
    return "\n\n".join(dict.fromkeys(text.split("\n\n")))


def read_tokenizer(model: str) -> Tokenizer:
    try:
        is_folder = Path(model).is_dir()
        tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json") if is_folder else Tokenizer.from_pretrained(model)
    except Exception as error:  # The library raises no narrower kind.
        raise WorkloadError(f"cannot read the tokenizer of {model}: {error}") from None
    tokenizer.no_truncation()
    return tokenizer


async def play(driver: Driver, script: Script) -> list[Record]:
    """Hold all the conversations at once. Each takes its next turn as soon as it has its answer."""
    records = []

    async def converse(turns: list[str]) -> None:
        messages = [{"role": "system", "content": script.system}]
        for text in turns:
            messages = [*messages, {"role": "user", "content": text}]
            tokens = script.output_tokens
            request = Request(messages=messages, max_tokens=tokens, tenant=script.tenant, shares_prefix=True)
            answer = Answer(Row(0, tokens), request, time.perf_counter)
            records.append(await answer.receive(driver, 0, None, _TIMEOUT_SECONDS))
            messages = [*messages, {"role": "assistant", "content": answer.text}]

    await asyncio.gather(*map(converse, script.conversations))
    if failed := next((record for record in records if record.failed), None):
        raise TargetError(f"a turn failed ({failed.outcome}: {failed.detail})")
    return records


async def fill_slots(url: str, script: Script) -> int:
    """Put the system prompt in every slot of llama.cpp, and return how many tokens that computed.

    Its slots share no cache, so each would compute the system prompt for itself. It is faster to save one slot to a
    file, and to restore that in the others.
    """
    messages = [{"role": "system", "content": script.system}, {"role": "user", "content": "."}]
    async with connect_http(url, "llama.cpp's server", read_credentials()) as http:
        async with http.call("/v1/chat/completions", {"messages": messages, "id_slot": 0, "max_tokens": 1}) as response:
            computed = int((await response.json())["usage"]["prompt_tokens"])
        for slot in range(len(script.conversations)):
            async with http.call(f"/slots/{slot}?action={'restore' if slot else 'save'}", {"filename": "system"}):
                pass
    return computed


def _cut(text: str, tokenizer: Tokenizer, lengths: list[int]) -> Iterator[str]:
    """Return adjacent pieces of the text, of so many tokens each."""
    starts = [start for start, _ in tokenizer.encode(text, add_special_tokens=False).offsets]
    if len(starts) < sum(lengths):
        raise WorkloadError(f"these rounds of agent need {sum(lengths):,} tokens, but the text has {len(starts):,}")
    starts.append(len(text))
    return (text[starts[first] : starts[end]] for first, end in pairwise(accumulate(lengths, initial=0)))
