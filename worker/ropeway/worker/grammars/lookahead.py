"""Follows guesses of a request's next tokens through its grammar."""

import time
from typing import TYPE_CHECKING

from ropeway.worker.grammars.loop_share import LoopShare

if TYPE_CHECKING:
    from ropeway.worker.grammars.matcher import Matcher

MAX_SECONDS = 0.005  # For one request in one iteration. The batch waits for this work.


class Lookahead:
    """It advances a copy of the matcher, so a guess that is rejected leaves the request's masks as they were."""

    def __init__(self, matcher: "Matcher", share: LoopShare) -> None:
        self.masks: list[bytes | None] = []  # The one that follows each token that was taken.
        self._matcher = matcher
        self._share = share
        self._deadline = time.thread_time() + MAX_SECONDS

    def allows(self, token: int) -> bool:
        return self._matcher.allows(token)

    def forced_token(self) -> int | None:
        return self._matcher.forced_token()

    def take(self, token: int) -> bool:
        if self._matcher.slow or time.thread_time() > self._deadline or not self.allows(token):
            return False
        tenant = self._matcher.owner.tenant
        if not self._share.reserve(tenant, self._matcher.mean_seconds):
            return False
        if not self.masks:
            self._matcher = self._matcher.fork()
        self._matcher.advance([token])
        self._share.spent(tenant, self._matcher.last_seconds)
        if self._matcher.error:  # If the model does sample that token, the request's own matcher gives the reason.
            return False
        self.masks.append(self._matcher.mask)
        return True
