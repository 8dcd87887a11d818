"""Counts the tokens of a request's reasoning, and says which token must come next once there are enough."""

from ropeway.protos import link_pb2


class Budget:
    def __init__(self, message: link_pb2.ReasoningBudget) -> None:
        self.free_text_id = message.free_text_id if message.HasField("free_text_id") else None
        self._tokens_left = message.tokens
        self._unseen_opening = message.opening_tag
        self._closing_tag = message.closing_tag
        self._closing_ids = list(message.closing_ids)
        self._closing_ids_sent = 0
        self._tail = b""  # Enough of the reasoning's end to find a closing tag that spans tokens.
        self._over = False

    @property
    def due(self) -> int | None:
        """The next token of the closing tag, if the budget is spent and the reasoning is still open."""
        if self._over or self._unseen_opening or self._tokens_left > 0:
            return None
        return self._closing_ids[self._closing_ids_sent]

    def count(self, token: int, piece: bytes) -> None:
        if self._over:
            return
        if self._unseen_opening:
            if not piece.startswith(b"\n"):  # A line break before the tag is optional.
                self._unseen_opening = self._unseen_opening.removeprefix(b"\n")
            shared = min(len(piece), len(self._unseen_opening))
            self._over = piece[:shared] != self._unseen_opening[:shared]  # Only an answer's start opens reasoning.
            self._unseen_opening = self._unseen_opening[shared:]
            piece = piece[shared:]
            if not piece:
                return
        self._closing_ids_sent = self._closing_ids_sent + 1 if token == self.due else 0
        self._tokens_left -= 1
        text = self._tail + piece
        self._tail = text[-len(self._closing_tag) :]
        self._over |= self._closing_tag in text or self._closing_ids_sent == len(self._closing_ids)
