"""The places in a schema's document, and the references between them. Nothing is ever fetched."""

from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from ropeway.router.grammars.lark import GrammarError

_MAX_ID_CHARACTERS = 2048
_DATA = ("const", "enum", "default", "examples")  # What these hold is no schema, whatever it looks like.
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


class Place:
    """A value in a document. There is one object for each place, so that work on it can be remembered."""

    def __init__(self, value: Any, parent: "Place | None" = None, key: str | int = "") -> None:
        self.value = value
        self.key = key
        self.parent = parent
        self.base: str = parent.base if parent else "https://schema.invalid/"  # References are relative to it.
        self._children: dict[str | int, Place] = {}
        self.id_keyword: str = parent.id_keyword if parent else _id_keyword(value)
        if isinstance(value, dict) and isinstance(value.get(self.id_keyword), str):
            self.base = _joined(self.base, value[self.id_keyword])[0]

    def __getitem__(self, key: str | int) -> "Place":
        if key not in self._children:
            self._children[key] = Place(self.value[key], self, key)
        return self._children[key]

    @property
    def children(self) -> list["Place"]:
        if isinstance(self.value, dict):
            return [self[key] for key in self.value]
        return [self[index] for index in range(len(self.value))] if isinstance(self.value, list) else []

    @property
    def pointer(self) -> str:
        """The JSON pointer, with long names cut short."""
        if self.parent is None:
            return "#"
        return f"{self.parent.pointer}/{str(self.key)[:64].replace('~', '~0').replace('/', '~1')}"


class Document:
    def __init__(self, schema: Any) -> None:
        self.root = Place(schema)

    def target_of(self, reference: Place) -> Place | None:
        """Return where the value of a `$ref` leads, or None if that is nowhere in this document."""
        if not isinstance(reference.value, str):
            return None
        base, fragment = _joined(reference.base, reference.value)
        if fragment and not fragment.startswith("/"):
            return self._identified.get((base, fragment))
        place = self.root if base == self.root.base else self._identified.get((base, ""))
        for step in fragment.split("/")[1:]:
            place = place and _child(place, step.replace("~1", "/").replace("~0", "~"))
        return place

    @cached_property
    def _identified(self) -> dict[tuple[str, str], Place]:
        """The schemas that have an `$id` or an anchor, by base and anchor."""
        found = {}
        pending = [self.root]
        while pending:
            place = pending.pop()
            pending += [each for each in place.children if each.key not in _DATA or place.key in _BY_NAME]
            for keyword in (place.id_keyword, "$anchor", "$dynamicAnchor"):
                if isinstance(place.value, dict) and isinstance(name := place.value.get(keyword), str):
                    found[place.base, name.partition("#")[2] if keyword == place.id_keyword else name] = place
        return found


def _id_keyword(root: Any) -> str:
    """Up to draft 4, `$id` was spelled `id`."""
    draft = root.get("$schema") if isinstance(root, dict) else None
    return "id" if isinstance(draft, str) and ("draft-04" in draft or "draft-03" in draft) else "$id"


def _joined(base: str, reference: str) -> tuple[str, str]:
    """Return the address that a reference has, and its fragment."""
    address, _, fragment = reference.partition("#")
    try:
        address = urljoin(base, address) if address else base
    except ValueError:
        address = ""
    if len(address) > _MAX_ID_CHARACTERS:
        raise GrammarError(f"an $id or a $ref has an address of more than {_MAX_ID_CHARACTERS} characters")
    return address, unquote(fragment)


def _child(place: Place, step: str) -> Place | None:
    if isinstance(place.value, dict):
        return place[step] if step in place.value else None
    is_index = isinstance(place.value, list) and step.isdecimal() and len(step) < 10
    return place[int(step)] if is_index and int(step) < len(place.value) else None
