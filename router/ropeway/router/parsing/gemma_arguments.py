"""Turns a call's arguments into a JSON object, when the model writes them as Gemma 4 does: `{city:<|"|>Oslo<|"|>}`."""

import json

import regex

from ropeway.router.text.markup import GEMMA_QUOTE

_QUOTE = regex.escape(GEMMA_QUOTE)
_SCALAR = r"(?P<scalar>-?[0-9][0-9.eE+-]*|true|false|null|None)(?P<following>\s*[,\]}])"
_VALUE_START = rf"\s*(?:{_SCALAR}|(?P<opening>{_QUOTE}|[\[{{]))"
# A bare key may hold a colon, so it ends only at one that a value follows.
_BARE_KEY = rf"(?P<key>[^\s<}}\0][^\n\0]{{0,255}}?)(?P<colon>:){_VALUE_START}"

_OBJECT = regex.compile(r"(?P<opening>\{)")
_VALUE = regex.compile(rf"{_VALUE_START}|\s*(?P<closing>\])")
_KEY = regex.compile(rf"\s*(?:{_BARE_KEY}|(?P<opening>{_QUOTE})|(?P<closing>\}}))")
_AFTER_VALUE = regex.compile(r"\s*(?:(?P<separator>[,:])|(?P<closing>[\]}]))")
_STRING_END = regex.compile(_QUOTE)


def may_be_bare(key: str) -> bool:
    """Whether a key is read back if it is written with no quotes."""
    match = _KEY.match(f"{key}:0,")
    return match is not None and match["key"] == key


class GemmaArguments:
    """Strings are released as they arrive. Text that fits nowhere ends the arguments."""

    def __init__(self) -> None:
        self._held = ""
        self._at = 0  # How much of the held text has been read.
        self._released: list[str] = []
        self._open: list[str] = []  # The brackets of the containers that have not been closed.
        self._expected: regex.Pattern[str] | None = _OBJECT  # It is None once the arguments have ended.

    def push(self, text: str, last: bool) -> tuple[str, str | None]:
        self._held += text
        while self._expected:
            read = self._read_string if self._expected is _STRING_END else self._read_token
            if not read():
                break
        self._held = self._held[self._at :]
        self._at = 0
        released, self._released = "".join(self._released), []
        return released, None if self._expected else self._held

    def _read_string(self) -> bool:
        end = _STRING_END.search(self._held, self._at, partial=True)
        assert end  # A partial match may be empty.
        self._released.append(json.dumps(self._held[self._at : end.start()], ensure_ascii=False)[1:-1])
        self._at = end.start()
        if end.partial:
            return False
        self._advance(end.end(), '"', _AFTER_VALUE)
        return True

    def _read_token(self) -> bool:
        assert self._expected
        match = self._expected.match(self._held, self._at, partial=True)
        if match is None:
            self._expected = None
            return False
        if match.partial:
            return False
        found = match.groupdict()
        if key := found.get("key"):
            self._advance(match.end("colon"), json.dumps(key, ensure_ascii=False) + ": ", _VALUE)
        elif scalar := found.get("scalar"):
            self._advance(match.end("scalar"), "null" if scalar == "None" else scalar, _AFTER_VALUE)
        elif separator := found.get("separator"):
            is_key_next = separator == "," and self._open[-1] == "{"
            self._advance(match.end(), f"{separator} ", _KEY if is_key_next else _VALUE)
        elif closing := found.get("closing"):
            self._open.pop()
            self._advance(match.end(), closing, _AFTER_VALUE if self._open else None)
        elif match["opening"] == GEMMA_QUOTE:
            self._advance(match.end(), '"', _STRING_END)
        else:
            self._open.append(match["opening"])
            self._advance(match.end(), match["opening"], _KEY if match["opening"] == "{" else _VALUE)
        return True

    def _advance(self, at: int, released: str, expected: "regex.Pattern[str] | None") -> None:
        self._at = at
        self._released.append(released)
        self._expected = expected
