"""Finds where a schema's values have arrays whose items must be unique, for the parser that drops their repeats."""

from ropeway.router.grammars.lark import GrammarError
from ropeway.router.grammars.schemas.intersections import Intersections
from ropeway.router.grammars.schemas.members import Members
from ropeway.router.grammars.schemas.shapes import ANY, Array, Choice, Object
from ropeway.router.parsing.sets import Sets


def find_sets(root: Choice, members: Members, intersections: Intersections) -> Sets:
    """The parser does not know which branch of a union a value follows, so each place stands for all of them."""
    found: dict[frozenset[Array | Object], Sets] = {}
    pending: list[tuple[list[Array | Object], Sets]] = []

    def at(choices: list[Choice]) -> Sets:
        shapes = [shape for choice in choices if choice is not ANY for shape in intersections.shapes_of(choice)]
        intersections.spend(1 + len(choices) + len(shapes))
        containers = [shape for shape in shapes if isinstance(shape, Array | Object)]
        key = frozenset(containers)
        if key not in found:
            found[key] = Sets()
            pending.append((containers, found[key]))
        return found[key]

    start = at([root])
    while pending:
        containers, sets = pending.pop()
        arrays = [shape for shape in containers if isinstance(shape, Array)]
        items = [members.items(shape) for shape in arrays]
        keywords = [shape.unique for shape, each in zip(arrays, items, strict=True) if each.drops_repeats]
        if keywords and keywords[0] and not all(each.drops_repeats or each.each_once for each in items):
            problem = "is not supported where another branch allows repeats: give the two arrays different names"
            raise GrammarError(f"{keywords[0].pointer[-300:]} {problem}")
        sets.is_set = bool(keywords)
        for index in range(max((len(each.prefix) for each in items), default=0)):
            sets.members[index] = at([each.prefix[index] if index < len(each.prefix) else each.rest for each in items])
        sets.other_items = at([each.rest for each in items])

        entries = [members.entries(shape) for shape in containers if isinstance(shape, Object)]
        unlisted = [value for each in entries for _, value in each.unlisted if value is not ANY]
        listed: dict[str, list[Choice]] = {}
        for each in entries:
            for name, value in each.listed.items():
                listed.setdefault(name, []).append(value)
        for name, values in listed.items():
            sets.members[name] = at(values if len(values) == len(entries) else values + unlisted)
        sets.other_entries = at(unlisted)
    return start
