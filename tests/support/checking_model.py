"""An engine with windowed and recurrent layers, on a model that checks everything that it reads."""

from collections import defaultdict

import fake_model
from fake_model import FakeResult

from ropeway.worker.cache_specs import AttentionSpec, RecurrentSpec, cache_groups
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.plan import LAST_TOKEN, Copy
from ropeway.worker.scheduling.sequence import Key, Request, Sampling

BLOCK = 4
FULL, STATE = AttentionSpec(1, 16), RecurrentSpec(1, 1, 1, 1, 1)


def window(tokens, head_dim=16):
    return AttentionSpec(1, head_dim, tokens)


def next_token(text):
    return hash(tuple(text)) % 3


class CheckingRunner:
    """A cached key is the whole text up to its token, and so is a state. Reading any other fails."""

    def __init__(self, limits):
        self.limits = limits
        self.plans = []
        self._tables = defaultdict(dict)
        self._device = defaultdict(dict)  # By pool and block, as is the next. A state is at offset 0 of its row.
        self._host = {}
        self._last = {}  # By slot: the text whose last token is the next decode's input.
        self._sampled = []  # The same, by row of the last result.

    def launch_transfers(self, plan):
        for slot, start, rows, _ in plan.accepted:
            self._last[slot] = self._sampled[rows[-1]]
            self._advance_states(slot, self._last[slot][:-1], start)
        for copy in plan.copies:
            self._copy(copy)

    def launch(self, plan):
        self.plans.append(plan)
        self.launch_transfers(plan)
        prefills = {slot: request.prompt + request.output for slot, request in plan.admitted}
        self._last |= prefills
        for group, slot, index, block in plan.new_blocks:
            self._tables[group, slot][index] = block
        texts = [self._last[span.slot][: span.start + 1] + span.token_ids[1:] for span in plan.spans()]
        self._attend(plan, texts)
        self._sampled = []
        for span, text in zip(plan.spans(), texts, strict=True):
            kept = span.start + 1 if span.token_ids[0] == LAST_TOKEN else len(text)
            self._advance_states(span.slot, text[:kept], span.start)
            contexts = [text[: len(text) - back] for back in reversed(range(span.samples))]
            sampled = [(*context, next_token(context)) for context in contexts]
            self._sampled += sampled
            if sampled:
                self._last[span.slot] = sampled[0]
        return FakeResult([text[-1] for text in self._sampled], [None] * len(self._sampled), [])

    def _copy(self, copy):
        if isinstance(copy, Copy):
            self._device[copy.pool, copy.target] = dict(self._device[copy.pool, copy.source])
            return
        for block, host_block in zip(copy.blocks, copy.host_blocks, strict=True):
            if copy.to_host:
                self._host[copy.pool, host_block] = dict(self._device[copy.pool, block])
            else:
                self._device[copy.pool, block] = dict(self._host[copy.pool, host_block])

    def _attend(self, plan, texts):
        for group, (spec, _, pool, _) in enumerate(self.limits.groups):
            if spec == STATE:
                continue
            for span, text in zip(plan.spans(), texts, strict=True):
                for at in range(span.start, len(text)):
                    self._device[pool, self._tables[group, span.slot][at // BLOCK]][at % BLOCK] = group, text[: at + 1]
            for span, text in zip(plan.spans(), texts, strict=True):
                for at in range(max(0, span.start + 1 - spec.window) if spec.window else 0, len(text)):
                    block = self._device[pool, self._tables[group, span.slot][at // BLOCK]]
                    assert block[at % BLOCK] == (group, text[: at + 1])

    def _advance_states(self, slot, text, start):
        for spec, _, pool, _ in self.limits.groups:
            if spec == STATE:
                assert start == 0 or self._device[pool, slot][0] == text[:start]
                self._device[pool, slot][0] = text


def engine_of(specs=(FULL,), budget=64, tokens=400, depth=1, snapshots=9, swap=0, drafter=None):
    limits = limits_of(specs, budget, tokens, snapshots, swap, drafter)
    return fake_model.engine_of(limits, CheckingRunner(limits), drafter, depth)


def limits_of(specs, budget, tokens, snapshots, swap, drafter):
    return Limits(
        4,
        budget,
        tokens // BLOCK,
        BLOCK,
        swap_blocks=swap,
        headroom_tokens=1,
        max_draft_rows=budget if drafter else 0,
        groups=cache_groups(specs),
        snapshots=snapshots,
        swap_states=swap // 10,
    )


def request(number, prompt, max_tokens, **more):
    return Request(Key(b"", number), tuple(prompt), max_tokens, Sampling(3), speculate=True, **more)


def output_of(each):
    return fake_model.undisturbed(each, lambda text, _: next_token(text))


def assert_all_is_free(engine, swap):
    for pool in engine.scheduler._cache.pools:
        assert (pool.available, pool.ref_counts, pool._covered) == (pool.size, {}, {})
    for manager in engine.scheduler._cache._managers:
        assert [run.start for run in manager._host_pool._free] == [0] * bool(swap)


KINDS = {
    "one window": [window(9)],
    "full and windows": [FULL, window(9), window(9)],
    "a window of 1": [FULL, window(1)],
    "two windows and two shapes": [FULL, window(5), window(14, head_dim=32)],
    "a larger pool for a smaller shape": [FULL, window(9, head_dim=128)],
    "recurrent": [STATE, FULL],
    "recurrent and a window": [STATE, FULL, window(9)],
}
