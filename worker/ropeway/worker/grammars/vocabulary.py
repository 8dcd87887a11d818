"""A router's vocabulary, in the form that llguidance takes. Workers have no tokenizer of their own."""

from dataclasses import dataclass
from threading import Lock, local

from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper

from ropeway.protos import link_pb2


class Vocabulary:
    def __init__(self, message: link_pb2.Vocabulary) -> None:
        self.digest = message.digest
        self.tokens = message.tokens
        self.mask_bytes = 4 * -(-len(message.tokens) // 32)
        self._eos_ids = list(message.eos_ids)
        self._tokenizer: LLTokenizer | None = None
        self._lock = Lock()
        self._of_thread = local()

    def tokenizer(self) -> LLTokenizer:
        """The first call builds a trie of the tokens, so make it on a thread."""
        with self._lock:
            if self._tokenizer is None:
                # llguidance takes a token that starts with 0xFF for a special one, which matches no text.
                tokens = [piece or b"\xff<[%d]>" % token for token, piece in enumerate(self.tokens)]
                wrapper = TokenizerWrapper(_Tokens(tokens, self._eos_ids[0]))
                self._tokenizer = LLTokenizer(wrapper, eos_token=self._eos_ids)
            return self._tokenizer

    def consume_without_gil(self, grammar: LLMatcher, token: int) -> None:
        """Advance a matcher while other threads run. An ambiguous grammar can take a second for one token.

        llguidance releases the GIL only for a batch of two or more, so a matcher that does nothing makes up the number.
        """
        own = self._of_thread
        if not hasattr(own, "executor"):
            own.executor = LLExecutor(1)  # In a shared one, a token could wait for another request's.
            own.filler = LLMatcher(self.tokenizer(), "", log_level=0)
        own.executor.consume_token_par([(grammar, token), (own.filler, token)])

    def mask_of(self, token: int) -> bytes:
        """Return the mask that allows this token alone."""
        return (1 << token).to_bytes(self.mask_bytes, "little")


@dataclass
class _Tokens:
    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: str | bytes) -> list[int]:
        """llguidance tokenizes only text that a grammar forces, and routers turn forcing off."""
        return []
