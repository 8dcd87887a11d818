"""When to try again and where, and how a broken stream goes on. It does no I/O, so both clients share it."""

import math
import random
from collections.abc import Callable, Sequence

from ropeway.client import _results
from ropeway.client._errors import DeadlineExceeded, Overloaded, RopewayError, ServerError, Unavailable
from ropeway.client._results import Chunk, Completion, PromptLogprobs
from ropeway.protos import inference_pb2 as api

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 8.0
LONGEST_PUSHBACK_SECONDS = 60.0

_random = random.SystemRandom()  # A program's seed would put all its copies in step.


class Attempts:
    """One call's tries. A round tries each target once, and a pause comes between rounds."""

    def __init__(self, targets: Sequence[str], retries: int, timeout: float | None, clock: Callable[[], float]) -> None:
        self._targets, self._retries, self._clock = targets, retries, clock
        self._deadline = math.inf if timeout is None else clock() + timeout
        self._turn = self._pauses = 0
        self._round: list[RopewayError] = []

    @property
    def target(self) -> str:
        return self._targets[self._turn % len(self._targets)]

    def seconds_left(self) -> float | None:
        if (left := self._deadline - self._clock()) <= 0:
            raise DeadlineExceeded("the call did not finish in time")
        return left if left < 1e8 else None  # gRPC's clock overflows on far deadlines.

    def progressed(self) -> None:
        """A long stream may outlive any number of routers, so only failures in a row count."""
        self._pauses, self._round = 0, []

    def pause_after(self, error: RopewayError) -> float:
        """The seconds to wait before the next try. Raises if there is to be none."""
        if not isinstance(error, Unavailable | Overloaded):
            raise error from None
        self._turn += 1
        self._round.append(error)
        # Overload ends the round: the routers share their workers, and the next would only be asked for the same.
        if isinstance(error, Unavailable):
            if len(self._round) < len(self._targets):
                return 0.0
            error = Unavailable("; ".join(map(str, self._round)))
        asked = (error.retry_after or 0.0) if isinstance(error, Overloaded) else 0.0
        backoff = min(FIRST_PAUSE_SECONDS * 2 ** min(self._pauses, 32), LONGEST_PAUSE_SECONDS)
        pause = max(backoff * _random.uniform(0.5, 1), asked * _random.uniform(1, 1.25))
        if self._pauses >= self._retries or asked > LONGEST_PUSHBACK_SECONDS or self._clock() + pause >= self._deadline:
            raise error from None
        self._pauses, self._round = self._pauses + 1, []
        return pause


class Answer:
    """The output so far, over any number of routers."""

    def __init__(self, request: api.GenerateRequest, attempts: Attempts) -> None:
        self.completion: Completion | None = None
        self.request, self._attempts = request, attempts
        self._chunks: list[Chunk] = []
        self._request_id = ""
        self._next_position = request.scoring.start  # That of the first score of the prompt that is still to come.

    def take(self, response: api.GenerateResponse) -> Chunk:
        received = self.request.resume_token_ids
        if response.index != len(received):
            raise ServerError(f"{self._attempts.target} sent token {response.index} in place of token {len(received)}")
        if response.HasField("seed"):
            if self.request.model and not response.model:
                raise ServerError(f"{self._attempts.target} is too old to choose a model, and would use its only one")
            if self.request.adapter and not response.adapter:
                raise ServerError(f"{self._attempts.target} is too old for adapters, and would use the base model")
            if not response.messages_with_parts and any(message.parts for message in self.request.chat.messages):
                raise ServerError(f"{self._attempts.target} is too old for images, and would answer without them")
            # Another model would go on from these ids with nonsense.
            self.request.sampling.seed, self.request.fingerprint = response.seed, response.fingerprint
        chunk = _results.chunk(response, self._next_position)
        if chunk.prompt_logprobs:
            self._take_scores(chunk.prompt_logprobs)
        if chunk.token_ids or chunk.prompt_logprobs:
            self._attempts.progressed()
        received.extend(response.token_ids)
        self._request_id = response.request_id or self._request_id
        self._chunks.append(chunk)
        if response.HasField("finish"):
            seed = self.request.sampling.seed
            self.completion = _results.completion(self._chunks, response.finish, seed, self._request_id)
        return chunk

    def _take_scores(self, scores: Sequence[PromptLogprobs]) -> None:
        first = scores[0].position
        if first != self._next_position:
            raise ServerError(f"{self._attempts.target} scored position {first} in place of {self._next_position}")
        self._next_position += len(scores)
        # Another router is asked for the last of these again, since the position after it may be past the prompt.
        self.request.scoring.start = self._next_position - 1

    def cut_short(self) -> Unavailable:
        return Unavailable(f"{self._attempts.target} ended the stream before the answer was finished")

    def result(self) -> Completion:
        if self.completion is None:
            raise RopewayError("the stream was closed, or failed, before the answer was finished")
        return self.completion
