"""Tells a column of the user's own, which is left alone, from one that was meant to change the answer."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

MAX_OWN_COLUMNS = 1000
NOT_OF_THE_ANSWER = {"timeout", "tenant", "headers", "priority"}
_MAX_SHOWN = 10
_MAX_NAME = 80
_NEAR_TO_COMMON_WORDS = {"model"}  # A column called `mode` or `models` is no slip.


class Columns:
    def __init__(self, known: Collection[str], advice: Mapping[str, str]) -> None:
        """`advice` says what to write in place of a name that is an option elsewhere."""
        self._known = known
        self._advice = {_letters(name): text for name, text in advice.items()}
        self._advice |= {_letters(name): f"did you mean {name}?" for name in known}
        self._spellings = [_letters(name) for name in known if name not in _NEAR_TO_COMMON_WORDS]
        self._harmless: set[str] = set()  # In this kind of row.
        self._own: dict[str, None] = {}

    def for_other_rows(self, known: Collection[str], advice: Mapping[str, str]) -> "Columns":
        """Return the columns of another kind of row in the same file. The limit and the note cover both."""
        other = Columns(known, advice)
        other._own = self._own
        return other

    def known_of(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row's known columns. A null is a column left out."""
        given = {name: value for name, value in row.items() if value is not None}
        for name in given:
            if name not in self._known:
                self._leave_alone(name[:_MAX_NAME])
        return {name: value for name, value in given.items() if name in self._known}

    def _leave_alone(self, name: str) -> None:
        if name in self._harmless:
            return
        if advice := self._advice_for(_letters(name)):
            raise ValueError(f"{name!r} is not a field; {advice} If the column is your own, give it another name")
        if name not in self._own and len(self._own) == MAX_OWN_COLUMNS:
            raise ValueError(f"the file has over {MAX_OWN_COLUMNS:,} different columns")
        self._own[name] = None
        self._harmless.add(name)

    def _advice_for(self, letters: str) -> str | None:
        """A slip changes a name's length by one at most, which sets `prompt_id` apart from `promt`."""
        candidates = [each for each in self._spellings if abs(len(each) - len(letters)) <= 1]
        near = difflib.get_close_matches(letters, candidates, 1, cutoff=0.85)
        return self._advice.get(letters) or (self._advice[near[0]] if near else None)

    @property
    def note(self) -> str | None:
        if not self._own:
            return None
        shown = ", ".join(map(repr, list(self._own)[:_MAX_SHOWN]))
        more = f" and {len(self._own) - _MAX_SHOWN:,} more" if len(self._own) > _MAX_SHOWN else ""
        return f"These columns are not options, and are left alone: {shown}{more}"


def converted(row: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row with each value as its kind. A number may be written as 20.0 or "20", as tables export it."""
    values = {}
    for key, value in row.items():
        try:
            values[key] = msgspec.to_builtins(msgspec.convert(value, kinds[key], strict=False))
        except msgspec.ValidationError as error:
            raise ValueError(f"{key}: {error}") from None
    return values


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
