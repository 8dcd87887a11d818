"""Shares the vision tower among the prompts that have images, and holds their chunks back until it is done."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from ropeway.fairness.queue import Account
from ropeway.worker.scheduling.images.output_cache import OutputCache
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import ImageSpan, Span, TowerStep
from ropeway.worker.scheduling.sequence import Crop, Key, Sequence


@dataclass(slots=True)
class _Share:
    """A tenant's part of the tower, for as long as it waits for it."""

    served: float  # In tokens, divided by its weight.
    oldest_is_next: bool = True


class ImageScheduler:
    """The tower runs a step at a time, and a step takes as much of the token budget as it has arithmetic.

    Each plan works out anew which outputs are wanted: for each prefill that may run, those of its next crops, up to the
    first that is unfinished. So no sequence holds an output, and whatever fills the cache belongs
    to a prefill that can advance.
    """

    def __init__(self, limits: Limits) -> None:
        assert limits.images is not None
        self.cache = OutputCache(limits.images, limits.block_tokens)
        self.encoded = 0  # The crops that the tower has finished.
        self.cache_hits = 0  # The times that a prompt used an output which another had used.
        self._limits = limits.images
        self._longest_chunk = limits.max_num_batched_tokens
        self._wanted: set[bytes] = set()
        self._awaited: dict[Sequence, Crop] = {}  # Each prefill's first unfinished crop, if a chunk could reach it.
        self._shares: dict[Account[Key], _Share] = {}
        self._credit = 0  # In tokens. A step that costs more than an iteration allows is repaid in the next ones.
        self._steps: list[TowerStep] = []
        self._overran = False  # Whether the last chunks passed their budget, to take in a whole crop.

    def plan_tower(self, prefills: list[Sequence], budget: int, has_decodes: bool) -> tuple[list[Sequence], int]:
        """Plan the tower's steps. Return the prefills that can then advance, and the budget that is left for them.

        The tower gets half of the budget, or all of it if no prefill can advance without it.
        """
        self._wanted.clear()
        self._awaited.clear()
        for sequence in prefills:
            if sequence.request.crops:
                self._look_ahead(sequence)
        if not self._awaited:
            self._shares.clear()
            return self._in_turn(prefills), budget

        others_advance = any(map(self._can_advance, prefills))
        allowance = math.ceil(budget / 2) if others_advance else budget
        debt = min(0, self._credit) if others_advance or has_decodes else 0
        spent = self._plan_steps(allowance + debt)
        self._credit = allowance + debt - spent
        return self._in_turn(list(filter(self._can_advance, prefills))), budget - min(spent, allowance)

    def forget(self, sequence: Sequence) -> None:
        self._awaited.pop(sequence, None)

    def take_steps(self) -> tuple[TowerStep, ...]:
        steps = tuple(self._steps)
        self._steps.clear()
        return steps

    def fit_chunks(self, sizes: dict[Sequence, int], room: int) -> dict[Sequence, int]:
        """End each chunk before any unfinished crop, and never inside one whose tokens see each other.

        A chunk that begins with such a crop takes all of it, beyond its budget but within `room`. Only one chunk of an
        iteration may do so.
        """
        fitted = {}
        held_back = []
        for sequence, size in sizes.items():
            start = sequence.computed_tokens
            end = min(start + size, self._awaited[sequence].start) if sequence in self._awaited else start + size
            cut = self._whole_crop_around(sequence, end)
            if cut and cut.start <= start:
                held_back.append((sequence, cut.end - start))
            else:
                fitted[sequence] = (cut.start if cut else end) - start

        self._overran = bool(held_back)
        if held_back:
            sequence, size = held_back[0]
            while sum(fitted.values()) + size > room:
                fitted.popitem()
            fitted[sequence] = size
        return fitted

    def spans_in(self, sequences: Iterable[Sequence], chunks: list[Span], first_row: int) -> tuple[ImageSpan, ...]:
        """Return the rows that images fill. The chunks lie end to end from `first_row` of the batch."""
        spans = []
        for sequence, chunk in zip(sequences, chunks, strict=True):
            chunk_end = chunk.start + len(chunk.token_ids)
            for crop in _crops_between(sequence, chunk.start, chunk_end):
                output = self.cache.use(crop.key)
                start, end = max(crop.start, chunk.start), min(crop.end, chunk_end)
                tokens = range(start - crop.start, end - crop.start)
                spans.append(ImageSpan(first_row + start - chunk.start, start, tokens, output.blocks))
                if end == crop.end:
                    self.cache_hits += output.used
                    output.used = True
            first_row += len(chunk.token_ids)
        return tuple(spans)

    def _in_turn(self, prefills: list[Sequence]) -> list[Sequence]:
        """After an iteration that passed its budget, leave out the prefills that might do so, if there are others."""
        if not self._overran:
            return prefills
        self._overran = False
        return [each for each in prefills if not self._whole_crop_around(each, each.computed_tokens + 1)] or prefills

    def _whole_crop_around(self, sequence: Sequence, end: int) -> Crop | None:
        """Return the crop that cannot be cut, and that a chunk with this end would cut."""
        return next(_crops_between(sequence, end, end), None) if self._limits.tower.bidirectional else None

    def _look_ahead(self, sequence: Sequence) -> None:
        start = sequence.computed_tokens
        for crop in _crops_between(sequence, start, start + self._longest_chunk):
            self._wanted.add(crop.key)
            if crop.key not in self.cache or self.cache.use(crop.key).steps_left:
                self._awaited[sequence] = crop
                return
        self._awaited.pop(sequence, None)

    def _can_advance(self, sequence: Sequence) -> bool:
        return sequence not in self._awaited or sequence.computed_tokens < self._awaited[sequence].start

    def _plan_steps(self, credit: int) -> int:
        """Give each step to the tenant that has had the least, until the credit is spent. Return what they cost.

        Once a crop finds no room, no other is begun, so that small ones cannot keep a large one out.
        """
        self._renew_shares()
        spent = 0
        may_begin = True
        while spent < credit and (sequence := self._next_in_turn(may_begin)):
            crop = self._awaited[sequence]
            begins = crop.key not in self.cache
            output = self.cache.add(crop.key, crop.tokens, self._wanted) if begins else self.cache.use(crop.key)
            if output is None:
                may_begin = False
                continue

            output.steps_left -= 1
            cost = self._limits.step_tokens(crop.height, crop.width)
            blocks = () if output.steps_left else output.blocks
            self._steps.append(TowerStep(output.lane, cost, crop.pixels if begins else None, blocks))
            spent += cost
            sequence.account.charge(cost)
            share = self._shares[sequence.account]
            share.served += cost / sequence.account.weight
            share.oldest_is_next ^= begins
            if not output.steps_left:
                self.encoded += 1
                for each in [each for each, awaited in self._awaited.items() if awaited.key == crop.key]:
                    self._look_ahead(each)
        return spent

    def _renew_shares(self) -> None:
        """A tenant that starts to wait is level with the one that has had the least, so idle time earns nothing."""
        accounts = dict.fromkeys(sequence.account for sequence in self._awaited)
        level = min((share.served for account, share in self._shares.items() if account in accounts), default=0.0)
        self._shares = {account: self._shares.get(account) or _Share(level) for account in accounts}

    def _next_in_turn(self, may_begin: bool) -> Sequence | None:
        """A tenant finishes one crop before it begins another.

        Its crops go by turns to its oldest prompt, so that a long one ends, and to the one that is nearest done.
        """
        by_account: defaultdict[Account[Key], list[Sequence]] = defaultdict(list)
        for sequence, crop in self._awaited.items():
            if may_begin or crop.key in self.cache:
                by_account[sequence.account].append(sequence)
        if not by_account:
            return None
        account = min(by_account, key=lambda each: self._shares[each].served)
        own = by_account[account]
        begun = [each for each in own if self._awaited[each].key in self.cache]
        if begun or self._shares[account].oldest_is_next:
            return (begun or own)[0]
        return min(own, key=attrgetter("prefill_left"))


def _crops_between(sequence: Sequence, start: int, end: int) -> Iterator[Crop]:
    """Yield the crops that end after one position and start before the other."""
    crops = sequence.request.crops
    for crop in crops[bisect_right(crops, start, key=attrgetter("end")) :]:
        if crop.start >= end:
            return
        yield crop
