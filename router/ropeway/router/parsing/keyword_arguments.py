"""Turns a call's arguments into a JSON object, when the model writes them as in Python: `(city="Oslo", days=2)`."""

import json

import regex

KEYWORD = r"[^\s=(),\x00][^\n=(),\x00]{0,255}"
_NEXT = regex.compile(rf"[(,]\s*(?P<key>{KEYWORD})=|(?:\(\s*)?\)")


class KeywordArguments:
    """Each value is JSON, and is passed on as it was written. Text that fits nowhere ends the arguments."""

    def __init__(self) -> None:
        self._held = ""
        self._has_keys = False
        self._in_value = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def push(self, text: str, last: bool) -> tuple[str, str | None]:
        self._held += text
        released = ""
        while True:
            if self._in_value:
                released += self._read_value()
            match = _NEXT.match(self._held, partial=True)
            if match and match.partial:
                return released, None
            self._held = self._held[match.end() if match else 0 :]
            if match is None or match["key"] is None:
                return released + ("}" if self._has_keys else "{}"), self._held
            released += (", " if self._has_keys else "{") + json.dumps(match["key"], ensure_ascii=False) + ": "
            self._has_keys = True
            self._in_value = True

    def _read_value(self) -> str:
        """Take the held text up to the comma or the parenthesis that ends the value, or else all of it."""
        text, self._held = self._held, ""
        for at, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character in ",)" and not self._depth:
                self._in_value = False
                self._held = text[at:]
                return text[:at]
            else:
                self._in_string = character == '"'
                self._depth += (character in "[{") - (character in "]}")
        return text
