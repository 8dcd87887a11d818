"""Works out the members of an array or an object: which it may have, which it must, and what each may be."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from ropeway.router.grammars.schemas.document import Place
from ropeway.router.grammars.schemas.intersections import Intersections
from ropeway.router.grammars.schemas.reader import Reader
from ropeway.router.grammars.schemas.shapes import ANY, NOTHING, Array, Choice, Constants, Object, Places
from ropeway.router.grammars.terminals.strings import Pattern, Text

MAX_COUNTED_MEMBERS = 48  # A rule has 64 bits: one for each member that has been given, and some to count them.


@dataclass(frozen=True)
class Items:
    prefix: list[Choice]
    rest: Choice
    least: int
    most: int | None
    each_once: Constants | None = None  # Set if the items are some of these, with no repeats.
    drops_repeats: bool = False  # Set if they must be unique, and only the parser can see to that.

    @property
    def values(self) -> list[Choice]:
        return [*self.prefix, self.rest]


@dataclass(frozen=True)
class Entries:
    required: dict[str, Choice]
    optional: dict[str, Choice]
    unlisted: list[tuple[Text, Choice]]  # Each has its own names.
    least: int  # This and `most` count only the entries that are not required.
    most: int | None
    invites_unlisted: bool  # Whether a keyword allows unlisted names, and not just the lack of one.

    @property
    def listed(self) -> dict[str, Choice]:
        return self.required | self.optional

    @property
    def values(self) -> list[Choice]:
        return [*self.listed.values(), *(value for _, value in self.unlisted)]


class Members:
    def __init__(self, reader: Reader, intersections: Intersections) -> None:
        self._reader = reader
        self._intersections = intersections
        self._items: dict[Array, Items] = {}
        self._entries: dict[Object, Entries] = {}

    def items(self, shape: Array) -> Items:
        if shape not in self._items:
            prefix = [self._reader.read(each) for each in shape.prefix[: shape.most]]
            rest = NOTHING if shape.most == len(prefix) else self._reader.read(shape.rest)
            items = Items(prefix, rest, shape.least, shape.most)
            may_repeat = shape.most is None or shape.most > 1
            self._items[shape] = self._unique(items, shape.unique) if shape.unique and may_repeat else items
        return self._items[shape]

    def entries(self, shape: Object) -> Entries:
        if shape not in self._entries:
            self._entries[shape] = self._read_entries(shape)
        return self._entries[shape]

    def _unique(self, items: Items, keyword: Place) -> Items:
        shapes = self._intersections.shapes_of(items.rest)
        constants = [each for each in shapes if isinstance(each, Constants)]
        count = sum(len(each.values) for each in constants)
        if not items.prefix and len(constants) == len(shapes) and count <= MAX_COUNTED_MEMBERS:
            return replace(items, each_once=Constants.of(value for each in constants for value in each.values.values()))
        # Dropping an item must not leave too few, or move another into the prefix.
        if self._reader.strict and items.least <= 1 and len(items.prefix) <= 1:
            return replace(items, drops_repeats=True)
        advice = f"leave it out, or list up to {MAX_COUNTED_MEMBERS} items in an enum"
        self._reader.cannot_enforce(keyword, f"is not supported with prefixItems, or a minItems above 1: {advice}")
        return items

    def _read_entries(self, shape: Object) -> Entries:
        intersections = self._intersections
        keys = self._reader.read(shape.names)
        places = self._places_by_name(shape, [] if shape.closed else self._fixed_names(keys))
        listed = {
            name: self._reader.read(each) if self._may_name(keys, name) else NOTHING for name, each in places.items()
        }
        unlisted = [] if shape.closed else self._unlisted(shape, keys, tuple(listed))
        intersections.spend(len(listed))

        required = {name: listed.pop(name) for name in shape.required}
        least = max(shape.least - len(required), 0)
        if least > 1 and (unlisted or len(places) > MAX_COUNTED_MEMBERS):  # A repeated name would count twice.
            assert shape.least_at
            problem = "may exceed the number of required properties by 1 at most: require more, or use an array"
            self._reader.cannot_enforce(shape.least_at, problem)
            least = 1
        most = None if shape.most is None else shape.most - len(required)
        invites = any(each.additional or each.patterns for each in shape.properties)
        return Entries(required, listed, unlisted, least, most, invites)

    def _fixed_names(self, keys: Choice) -> list[str]:
        """Pydantic gives the keys of an integer enum as numbers, though they are written as strings."""
        constants = [each for each in self._intersections.shapes_of(keys) if isinstance(each, Constants)]
        self._intersections.spend(sum(len(each.values) for each in constants))
        values = [value for each in constants for value in each.values.values()]
        return [str(value) for value in values if type(value) in (str, int)]

    def _may_name(self, keys: Choice, name: str) -> bool:
        if keys is ANY:
            return True
        shapes = self._intersections.shapes_of(keys)
        self._intersections.spend(len(shapes))
        number = int(name) if re.fullmatch("-?[0-9]{1,19}", name) else name
        has = self._intersections.has
        return any(has(each, name) or (isinstance(each, Constants) and has(each, number)) for each in shapes)

    def _places_by_name(self, shape: Object, more_names: list[str]) -> dict[str, Places]:
        places: dict[str, list[Place]] = defaultdict(list)
        for properties in shape.properties:
            for name, place in (properties.listed or {}).items():
                places[name].append(place)
        for name in (*shape.required, *more_names):
            places.setdefault(name, [])
        for properties in shape.properties:
            if not (properties.patterns or properties.additional):
                continue
            self._intersections.spend(len(places))
            for name, own in places.items():
                matched = [place for each, place in properties.patterns.items() if self._matches(each, name)]
                own += matched
                if properties.additional and not matched and name not in (properties.listed or {}):
                    own.append(properties.additional)
        return {name: tuple(own) for name, own in places.items()}

    def _matches(self, pattern: Pattern, name: str) -> bool:
        return self._intersections.has(Text(patterns=(pattern,)), name)

    def _unlisted(self, shape: Object, keys: Choice, listed: tuple[str, ...]) -> list[tuple[Text, Choice]]:
        """Split the other names by which patterns they match, since that decides their values' schemas."""
        groups = [each for each in self._intersections.shapes_of(keys) if isinstance(each, Text)]
        patterns = dict.fromkeys(pattern for properties in shape.properties for pattern in properties.patterns)
        for pattern in patterns:
            groups = self._split(groups, Text(patterns=(pattern,)), Text(unless=(pattern,)))
        unlisted = []
        for group in groups:
            places: list[Place] = []
            for properties in shape.properties:
                matched = [place for each, place in properties.patterns.items() if each in group.patterns]
                places += matched or filter(None, [properties.additional])
            value = self._reader.read(tuple(places))
            if value.options:
                unlisted += [(names, value) for names in self._split([group], Text(except_for=listed))]
        return unlisted

    def _split(self, groups: list[Text], *limits: Text) -> list[Text]:
        parts = (self._intersections.of_shapes(group, limit) for group in groups for limit in limits)
        return [each for each in parts if isinstance(each, Text)]
