"""What a router chooses for a prompt, which another router must choose alike to resume the answer.

The choices follow the fingerprint in an answer's first message, and so come back with a caller that resumes.
"""

import calendar
import re
import time
from collections.abc import Callable
from datetime import datetime, timedelta

from ropeway.router.errors import InvalidRequest

_FINGERPRINT = re.compile(
    r"[^+]*(?:\+t(?P<time>[0-9]{1,11}))?(?:\+n(?P<length>[1-9][0-9]{0,9}))?(?:\+i(?P<image>[1-9][0-9]{0,9}))?"
)


def local_seconds() -> float:
    """Return the local time as seconds since 1970, so that it reads the same in any other time zone."""
    return calendar.timegm(time.localtime())


class PromptChoices:
    def __init__(self, fingerprint: str = "", clock: Callable[[], float] = local_seconds) -> None:
        match = _FINGERPRINT.fullmatch(fingerprint)
        if match is None:
            raise InvalidRequest("is not one that a router gave", field="fingerprint")
        self._clock = clock
        self._time = int(match["time"]) if match["time"] else None
        self._length = int(match["length"]) if match["length"] else None
        self._image_tokens = int(match["image"]) if match["image"] else None

    @property
    def suffix(self) -> str:
        """The text that follows the fingerprint. It is empty if nothing was chosen."""
        choices = {"t": self._time, "n": self._length, "i": self._image_tokens}
        return "".join(f"+{letter}{value}" for letter, value in choices.items() if value is not None)

    def format_time(self, pattern: str) -> str:
        if self._time is None:
            self._time = int(self._clock())
        return (datetime(1970, 1, 1) + timedelta(seconds=self._time)).strftime(pattern)

    def length(self, room: int) -> int:
        """Return how many tokens to keep of a prompt that is cut to fit."""
        self._length = self._length or room
        return self._length

    def image_tokens(self, workers_take: int) -> int:
        """Return the tokens to which a larger image is scaled down."""
        self._image_tokens = self._image_tokens or workers_take
        return self._image_tokens
