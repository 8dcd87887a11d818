"""Proves that no value matches two branches of a `oneOf`, which a grammar can then treat as an `anyOf`."""

from itertools import combinations, product

from ropeway.router.grammars.lark import GrammarError
from ropeway.router.grammars.schemas.intersections import Intersections
from ropeway.router.grammars.schemas.members import Members
from ropeway.router.grammars.schemas.shapes import Array, Choice, Constants, Object, Shape

_MAX_DEPTH = 3
_MAX_COMPARED_BRANCHES = 64  # More must differ in one constant, which shows without comparing each pair.


class Overlap:
    def __init__(self, members: Members, intersections: Intersections) -> None:
        self._members = members
        self._intersections = intersections

    def is_ruled_out(self, branches: list[Choice]) -> bool:
        if self._are_distinct_constants(branches) or self._have_distinct_tags(branches):
            return True
        if len(branches) > _MAX_COMPARED_BRANCHES:
            return False
        return all(self._are_apart(first, second, _MAX_DEPTH) for first, second in combinations(branches, 2))

    def _are_distinct_constants(self, branches: list[Choice]) -> bool:
        shapes = [shape for branch in branches for shape in self._intersections.shapes_of(branch)]
        constants = [shape.values for shape in shapes if isinstance(shape, Constants)]
        count = sum(map(len, constants))
        self._intersections.spend(len(shapes) + count)
        return len(constants) == len(shapes) and len(set().union(*constants)) == count

    def _have_distinct_tags(self, branches: list[Choice]) -> bool:
        shapes = [shape for branch in branches for shape in self._intersections.shapes_of(branch)]
        required = [self._members.entries(shape).required for shape in shapes if isinstance(shape, Object)]
        if len(required) < len(shapes):
            return False
        self._intersections.spend(sum(map(len, required)))
        shared = [name for name in required[0] if all(name in each for each in required)]
        return any(self._are_distinct_constants([each[name] for each in required]) for name in shared)

    def _are_apart(self, first: Choice, second: Choice, depth: int) -> bool:
        pairs = product(self._intersections.shapes_of(first), self._intersections.shapes_of(second))
        return all(self._shapes_are_apart(one, other, depth) for one, other in pairs)

    def _shapes_are_apart(self, first: Shape, second: Shape, depth: int) -> bool:
        try:
            both = self._intersections.of_shapes(first, second)
        except GrammarError:
            return False
        if both is None or not depth:
            return both is None
        if isinstance(first, Object) and isinstance(second, Object):
            names = dict.fromkeys(first.required + second.required)
            pairs = [(self._entry(first, name), self._entry(second, name)) for name in names]
        elif isinstance(first, Array) and isinstance(second, Array):
            ones, others = self._members.items(first).values, self._members.items(second).values
            count = min(max(first.least, second.least), max(len(ones), len(others)))
            pairs = [(ones[min(at, len(ones) - 1)], others[min(at, len(others) - 1)]) for at in range(count)]
        else:
            return False
        self._intersections.spend(len(pairs))
        return any(self._are_apart(one, other, depth - 1) for one, other in pairs)

    def _entry(self, shape: Object, name: str) -> Choice:
        entries = self._members.entries(shape)
        listed = entries.required.get(name) or entries.optional.get(name)
        return listed or Choice(tuple(value for _, value in entries.unlisted))
