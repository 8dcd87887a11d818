"""A whole schema, read as far as its values reach, with every part that no finite value matches known."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

from ropeway.router.grammars.lark import GrammarError
from ropeway.router.grammars.schemas.intersections import Intersections, TooComplex
from ropeway.router.grammars.schemas.members import Members
from ropeway.router.grammars.schemas.overlap import Overlap
from ropeway.router.grammars.schemas.reader import KeywordError, Reader
from ropeway.router.grammars.schemas.sets import find_sets
from ropeway.router.grammars.schemas.shapes import TYPES, Array, Choice, Object, Shape
from ropeway.router.parsing.sets import Sets
from ropeway.router.text.json_text import objects_in

MAX_SUBSCHEMAS = 20_000
_OVERLAPPING = "is supported only if its branches plainly exclude each other: use anyOf, or require a constant tag"

Part: TypeAlias = Shape | Choice
Need: TypeAlias = tuple[int, list[Choice] | tuple[Part, ...]]  # So many of these parts must have a value.


@contextmanager
def explaining() -> Iterator[None]:
    """Turn the errors that end the reading of a schema, which no one keyword may catch, into a GrammarError."""
    try:
        yield
    except KeywordError as error:
        raise GrammarError(str(error)) from None
    except TooComplex:
        advice = "use fewer of allOf, anyOf and oneOf, and simpler patterns"
        raise GrammarError(f"it combines schemas in too many ways: {advice}") from None


class Schema:
    def __init__(self, given: Any, intersections: Intersections, strict: bool, of_tool: bool = False) -> None:
        """Call it within `explaining`. With `strict`, every keyword must be enforced."""
        objects = sum(1 for _ in objects_in(given))
        if objects > MAX_SUBSCHEMAS:
            raise GrammarError(f"it has {objects} objects; the limit is {MAX_SUBSCHEMAS}")
        self.reader = Reader(given, intersections, strict)
        self.members = Members(self.reader, intersections)
        self.sets: Sets | None = None  # Where the parser must drop repeats.
        self.intersections = intersections
        self.root = self.reader.read((self.reader.document.root,))
        if of_tool:
            self.root = self._arguments(self.root)
        needs = self._read_all()
        self._possible = _possible(needs)
        self._check_exclusive()
        if any(isinstance(part, Array) and self.members.items(part).drops_repeats for part in needs):
            self.sets = find_sets(self.root, self.members, intersections)
        if not self.is_possible(self.root):
            endless = (
                "it accepts nothing: no finite value has all that it requires, as when a $ref leads back to itself"
            )
            raise GrammarError(self.reader.contradiction or endless)

    def is_possible(self, part: Part) -> bool:
        """Whether a finite value matches the part. A grammar must not let a model start on any other."""
        return part in self._possible

    def shapes_of(self, choice: Choice) -> list[Shape]:
        return [each for each in self.intersections.shapes_of(choice) if each in self._possible]

    @property
    def objects(self) -> list[Object]:
        """The shapes that a tool's arguments may have."""
        return [each for each in self.shapes_of(self.root) if isinstance(each, Object)]

    def _arguments(self, root: Choice) -> Choice:
        """A tool's schema that lists properties is taken to list them all, unless it says otherwise."""
        objects = [each for each in self.intersections.shapes_of(root) if isinstance(each, Object)]
        if root.options and not objects:
            raise GrammarError('type must be "object"')
        if len(objects) == 1 and objects[0] is not TYPES["object"]:
            properties = objects[0].properties
            lists_some = any(each.listed is not None for each in properties)
            if lists_some and not any(each.additional or each.patterns for each in properties):
                return Choice((replace(objects[0], closed=True),))
        return Choice(tuple(objects))

    def _read_all(self) -> dict[Part, list[Need]]:
        needs: dict[Part, list[Need]] = {}
        pending: list[Part] = [self.root]
        while pending:
            part = pending.pop()
            if part in needs:
                continue
            needs[part] = []
            if isinstance(part, Choice):
                needs[part] = [(1, part.options)]
                pending += part.options
            elif isinstance(part, Array):
                items = self.members.items(part)
                needed = items.values[: items.least]
                too_few = items.each_once is not None and len(items.each_once.values) < items.least
                needs[part] = [(len(needed) + too_few, needed)]
                pending += items.values
            elif isinstance(part, Object):
                entries = self.members.entries(part)
                values = entries.values
                count = len(entries.required)
                needs[part] = [(count, values[:count]), (entries.least, values[count:])]
                pending += values
        return needs

    def _check_exclusive(self) -> None:
        overlap = Overlap(self.members, self.intersections)
        for keyword, branches in self.reader.exclusive:  # A check may read more, and so add to the list.
            if not overlap.is_ruled_out(branches):
                self.reader.cannot_enforce(keyword, _OVERLAPPING)


def _possible(needs: dict[Part, list[Need]]) -> set[Part]:
    """Start from the parts that need nothing, and count down what the others lack."""
    lacking = {part: [count for count, _ in own] for part, own in needs.items()}
    users: dict[Part, list[tuple[Part, int]]] = defaultdict(list)
    for part, own in needs.items():
        for index, (_, candidates) in enumerate(own):
            for candidate in candidates:
                users[candidate].append((part, index))
    pending = [part for part, counts in lacking.items() if not any(counts)]
    possible = set(pending)
    while pending:
        for user, index in users[pending.pop()]:
            lacking[user][index] -= 1
            if user not in possible and max(lacking[user]) <= 0:
                possible.add(user)
                pending.append(user)
    return possible
