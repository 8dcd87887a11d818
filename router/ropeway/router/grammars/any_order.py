"""The rule for members that may come in any order: an object's entries, or a set's items.

In a fixed order, a model that starts with a later member could never give an earlier one. So the rule carries 64 bits,
which say what has been given. Optional members that find no bit may repeat, and required ones keep their order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ropeway.router.grammars.lark import EMPTY, Lark, any_of, repeated

_BITS = 64


@dataclass(frozen=True)
class Punctuation:
    opening: str = EMPTY
    separator: str = EMPTY
    closing: str = EMPTY


@dataclass(frozen=True)
class Unordered:
    required: Sequence[str] = ()
    optional: Sequence[str] = ()  # Each may come once.
    repeatable: Sequence[str] = ()
    least: int = 0  # This and `most` count only the members that are not required.
    most: int | None = None
    most_early: int | None = None  # How many of the repeatable ones may come while a required one is missing.


def in_any_order(lark: Lark, members: Unordered, marks: Punctuation) -> str:
    """Return the definition of a rule."""
    optional, repeatable = ([], []) if members.most == 0 else (members.optional, list(members.repeatable))
    if not (members.required or optional):
        return listed(any_of(repeatable) if repeatable else None, members.least, members.most, marks)
    most = members.most if members.most and (repeatable or members.most < len(optional)) else None
    room = _BITS - max(members.least, most or 0).bit_length()
    count = f"[{room}:{_BITS}]"
    most_early = members.most_early if repeatable and members.required else None
    early = f"[{room - (most_early or 0).bit_length()}:{room}]"
    room -= (most_early or 0).bit_length()
    member, after, counted = lark.reserve(), lark.reserve(), lark.reserve()

    options, complete = [], []
    flagged = members.required
    if len(flagged) > room:
        turn = f"[{room - len(flagged).bit_length()}:{room}]"
        room -= len(flagged).bit_length()
        flagged, ordered = flagged[:room], flagged[room:]
        options += [f"{each} {after}::incr({turn}) %if eq({turn}, {at})" for at, each in enumerate(ordered)]
        complete.append(f"eq({turn}, {len(ordered)})")
    options += [f"{each} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(flagged)]
    if flagged:
        complete.append(f"is_ones([0:{len(flagged)}])")

    is_counted = bool(members.least or most)
    following = counted if is_counted else after
    has_room = [f"lt({count}, {most})"] if most else []
    once, beyond = optional[: room - len(flagged)], optional[room - len(flagged) :]
    for bit, each in enumerate(once, len(flagged)):
        options.append(f"{each} {following}::set_bit({bit}) %if {_all([f'bit_clear({bit})', *has_room])}")
    options += [f"{each} {following}::_ %if {_all(has_room)}" for each in beyond]
    waiting = [] if most_early is None else complete
    options += [f"{each} {following}::_ %if {_all(has_room + waiting)}" for each in repeatable]
    if most_early:
        may_be_early = _all([*has_room, f"not({_all(complete)})", f"lt({early}, {most_early})"])
        options += [f"{each} {following}::incr({early}) %if {may_be_early}" for each in repeatable]
    lark.define(f"{member}::_ ", "\n  | ".join(options))
    if is_counted:
        # The condition always holds. Without one, llguidance takes the rule for an alias, and loses the increment.
        lark.define(f"{counted}::_ ", f"{after}::incr({count}) %if ge({count}, 0)")

    # A separator is allowed only if some member can follow it.
    unused = [] if beyond or repeatable else [f"not(is_ones([0:{len(flagged) + len(once)}]))"]
    may_go_on = f"or(not({_all(complete)}), {_all(has_room + unused)})"
    may_end = _all([*complete, f"ge({count}, {members.least})"] if members.least else complete)
    lark.define(f"{after}::_ ", f"{marks.separator} {member}::_ %if {may_go_on}\n  | {marks.closing} %if {may_end}")
    empty = "" if members.required or members.least else f" | {marks.opening} {marks.closing}"
    return f"{marks.opening} {member}::0x0{empty}"


def listed(item: str | None, least: int, most: int | None, marks: Punctuation) -> str:
    """Return the definition of a rule for so many of one kind of member."""
    if item is None or most == 0:
        return f"{marks.opening} {marks.closing}"
    more = repeated(f"{marks.separator} {item}", max(least - 1, 0), None if most is None else most - 1)
    return f"{marks.opening} ({item} {more}){'' if least else '?'} {marks.closing}"


def _all(conditions: list[str]) -> str:
    if not conditions:
        return "true"
    return conditions[0] if len(conditions) == 1 else f"and({conditions[0]}, {_all(conditions[1:])})"
