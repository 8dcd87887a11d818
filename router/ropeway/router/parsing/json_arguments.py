"""Finds where a call's arguments end, when the model writes them as a JSON object."""


class JsonArguments:
    """Passes the object on as it was written. Markup inside one of its strings is just text."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def push(self, text: str, last: bool) -> tuple[str, str | None]:
        if not self._depth:
            text = text.lstrip(" \n\t")
            if text and not text.startswith("{"):
                return "{}", text
        for at, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return text[: at + 1], text[at + 1 :]
        return text, None
