"""Divides an answer into blocks, for the dialects that send it so: its reasoning, its text and each of its calls."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.json import encode

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.dialect import event
from ropeway.router.errors import RequestError
from ropeway.router.requests.call import Call

Event = dict[str, Any]  # Its "type" is also its name in the stream.
Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str
    name: str
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False  # Another block follows it, or the answer ended other than by its length.

    @property
    def text(self) -> str:
        """The text so far. That of a call is its arguments."""
        return "".join(self.pieces)


class BlockAnswer(ABC):
    """An answer of one choice. A dialect supplies the events for the start and end of it, and for each block's."""

    def __init__(self, shows_reasoning: bool = True) -> None:
        self._shows_reasoning = shows_reasoning
        self._blocks: list[Block] = []
        self._finish = api.Finish()
        self._has_begun = False

    def events(self, index: int, call: Call, response: api.GenerateResponse) -> bytes:
        events = [] if self._has_begun else self._answer_started(call)
        self._has_begun = True
        for block, piece in self._add(response):
            if len(block.pieces) == 1:
                if block.index:
                    events += self._block_ended(self._blocks[block.index - 1])
                events += self._block_started(block)
            if piece:
                events += self._block_grew(block, piece)
        if response.HasField("finish") and self._blocks:
            events += self._block_ended(self._blocks[-1])
        return self._encode(events)

    def last_events(self) -> bytes:
        return self._encode(self._answer_ended())

    def error_events(self, error: RequestError, request_id: str) -> bytes:
        return self._encode(self._answer_failed(error, request_id))

    def buffer(self, index: int, call: Call, response: api.GenerateResponse) -> int:
        return sum(len(piece.encode()) for _, piece in self._add(response))

    def _add(self, response: api.GenerateResponse) -> Iterator[tuple[Block, str]]:
        """Add each piece of a response to its block, and yield the two before the next piece is added."""
        if response.reasoning and self._shows_reasoning:
            yield self._extend("reasoning", response.reasoning), response.reasoning
        if response.text:
            yield self._extend("text", response.text), response.text
        for delta in response.tool_calls:
            yield self._extend("call", delta.arguments, delta.id, delta.name), delta.arguments
        if response.HasField("finish"):
            self._finish = response.finish
            if self._blocks:
                self._blocks[-1].is_whole = response.finish.reason != api.FINISH_REASON_LENGTH

    def _extend(self, kind: Kind, piece: str, call_id: str = "", name: str = "") -> Block:
        """Only the first piece of a call has its id and its name."""
        if call_id or not self._blocks or self._blocks[-1].kind != kind:
            if self._blocks:
                self._blocks[-1].is_whole = True
            self._blocks.append(Block(len(self._blocks), kind, call_id, name))
        self._blocks[-1].pieces.append(piece)
        return self._blocks[-1]

    def _encode(self, events: list[Event]) -> bytes:
        return b"".join([event(encode(each), each["type"]) for each in events])

    @abstractmethod
    def whole(self) -> bytes: ...

    @abstractmethod
    def _answer_started(self, call: Call) -> list[Event]: ...

    @abstractmethod
    def _block_started(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _block_grew(self, block: Block, piece: str) -> list[Event]: ...

    @abstractmethod
    def _block_ended(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _answer_ended(self) -> list[Event]: ...

    @abstractmethod
    def _answer_failed(self, error: RequestError, request_id: str) -> list[Event]: ...
