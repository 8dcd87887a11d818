"""Decides what becomes of a field that no dialect's type has, and keeps the names of all that a request had ignored."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from urllib.parse import quote

from ropeway.router.api.http.failures import MAX_QUOTED, Refusal

_HEADER = "x-ignored-fields"
MAX_IGNORED = 128
_MAX_HEADER_CHARACTERS = 1024
_OTHER_DIALECTS = {"input_schema": "parameters", "parameters": "input_schema"}


class UnknownFields:
    """Agents send new fields every month, so their routes are `lenient`. Any route refuses a misspelt field."""

    def __init__(self, lenient: bool) -> None:
        self._lenient = lenient
        self._ignored: dict[str, None] = {}

    def meet(self, parent: str, name: str, known: Iterable[str]) -> None:
        """Ignore or refuse the field `name` of the object at the path `parent`, whose own fields are `known`."""
        name = name[:MAX_QUOTED]
        param = f"{parent}.{name}" if parent else name
        if _without_indexes(param) in self._ignored:
            return
        near = _near_miss(name, known)
        if near or not self._lenient:
            hint = f"; did you mean {near}?" if near else ""
            raise Refusal(f"{param} is not a known parameter{hint}", param, "unknown_parameter")
        self.ignore(param)

    def meet_type(self, param: str, given: str, known: Iterable[str]) -> None:
        """Ignore an object whose `type`, at the path `param`, is none of those `known`, unless it is misspelt."""
        name = f"{param}={given}"
        if _without_indexes(name) not in self._ignored and (near := _near_miss(given, known)):
            raise Refusal(f'{param} is "{given}"; did you mean {near}?', param, "invalid_value")
        self.ignore(name)

    def ignore(self, param: str) -> None:
        self._ignored[_without_indexes(param)] = None
        if len(self._ignored) > MAX_IGNORED:
            message = f"the request has more than {MAX_IGNORED} different fields that are not known, such as {param}"
            raise Refusal(message, code="unknown_parameter")

    @property
    def headers(self) -> dict[str, str]:
        """The response's header that names what was ignored, if anything was."""
        if not self._ignored:
            return {}
        names = ", ".join(quote(name, safe="[]=") for name in self._ignored)
        if len(names) > _MAX_HEADER_CHARACTERS:
            names = names[:_MAX_HEADER_CHARACTERS].rpartition(" ")[0] + " ..."
        return {_HEADER: names}


def _without_indexes(param: str) -> str:
    """A field that every message has is named once."""
    return re.sub(r"\[\d+\]", "[]", param)


def _near_miss(name: str, known: Iterable[str]) -> str | None:
    """Return the known name from which `name` differs by two letters at most, whatever its case and separators."""
    spellings = {_letters(each): each for each in known}
    given = _letters(_OTHER_DIALECTS.get(name, name))
    for close in get_close_matches(given, spellings, cutoff=0.8):
        shared = sum(block.size for block in SequenceMatcher(None, given, close).get_matching_blocks())
        if max(len(given), len(close)) - shared <= 2:
            return spellings[close]
    return None


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
