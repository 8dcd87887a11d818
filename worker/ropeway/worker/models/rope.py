"""The settings of rotary position embeddings. `rotary` turns them into a table."""

import math
from dataclasses import dataclass, replace
from typing import Self

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.models.values import Settings, flag, listed, number, refuse, require, size, table

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True)
class Rope:
    """Scaling slows waves down by `factor`. Under llama3 and yarn, how much depends on a wave's turns within the
    original context: fully below `low_turns`, and not at all above `high_turns`.
    """

    kind: str
    theta: float
    original_positions: int
    factor: float = 1.0
    low_turns: float = 1.0
    high_turns: float = 1.0
    amplitude: float = 1.0
    truncate: bool = False  # Whether yarn's ramp begins and ends on whole pairs.
    share: float = 1.0  # Of a head's channels, the first so many rotate. Under proportional, of its pairs.
    pair_factors: tuple[float, ...] = ()  # Under longrope, each pair's own factor.
    short_factors: tuple[float, ...] = ()  # Those that it has within the original context.

    def width(self, head_dim: int) -> int:
        return head_dim if self.kind == "proportional" else int(head_dim * self.share)

    @property
    def has_two_tables(self) -> bool:
        """Whether a sequence's factors change when it passes the original context."""
        return self.short_factors != self.pair_factors

    def for_context(self, tokens: int) -> Self:
        """Return the rope of sequences that have at most so many tokens."""
        return replace(self, pair_factors=self.short_factors) if tokens <= self.original_positions else self

    def check(self, head_dim: int) -> None:
        width = self.width(head_dim)
        if self.share != 1 and (width % 2 or not width or self.share > 1):
            refuse("partial_rotary_factor", self.share, f"a share of {head_dim} channels that is an even number")
        for key, factors in (("long_factor", self.pair_factors), ("short_factor", self.short_factors)):
            if self.kind == "longrope" and len(factors) != width // 2:
                refuse(key, factors, f"a list of {width // 2} numbers")

    @classmethod
    def from_config(
        cls, config: Settings, positions: int, default_theta: float = 10_000, partial: bool = False
    ) -> Self:
        """Older checkpoints have `rope_theta` beside `rope_scaling`; newer ones put both in `rope_parameters`."""
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        given = table(config, key)
        kind = str(given.get("rope_type", given.get("type", "default")))
        if kind not in _KINDS:
            raise UnsupportedError(f"config.json: {key} has the type {kind!r}; supported: {', '.join(_KINDS)}")
        if any(isinstance(value, dict) for value in given.values()):
            raise UnsupportedError(f"config.json: {key} is set for each type of layer, which is not supported")
        for settings in (config, given):
            require(settings, rope_interleaved=[False], mrope_section=[])
            if not partial and kind != "proportional":
                require(settings, partial_rotary_factor=[1])
        merged = {**table(config, "rope_parameters"), **config, **given}
        original = size({**given, **config}, "original_max_position_embeddings", positions)
        rope = cls(kind, number(merged, "rope_theta", default_theta), original)
        return replace(rope, share=number(merged, "partial_rotary_factor", 1))._scaled(given, positions)

    def _scaled(self, given: Settings, positions: int) -> Self:
        kind, theta = self.kind, self.theta
        if kind == "longrope":
            require(given, short_mscale=[], long_mscale=[])
            stretch = max(1, number(given, "factor", positions / self.original_positions))
            usual = math.sqrt(1 + math.log(stretch, max(2, self.original_positions)))
            long, short = (_factors(given, key) for key in ("long_factor", "short_factor"))
            amplitude = number(given, "attention_factor", usual)
            return replace(self, amplitude=amplitude, pair_factors=long, short_factors=short).for_context(positions)
        factor = 1.0 if kind == "default" else number(given, "factor", 1 if kind == "proportional" else None)
        if kind == "llama3":
            low, high = number(given, "low_freq_factor"), number(given, "high_freq_factor")
            return replace(self, factor=factor, low_turns=low, high_turns=high)
        if kind == "yarn":
            if theta <= 1:
                refuse("rope_theta", theta, "above 1")
            low, high = number(given, "beta_slow", 1), number(given, "beta_fast", 32)
            # vLLM's attn_factor multiplies the usual amplitude, and transformers' attention_factor replaces it.
            usual = _yarn_amplitude(given, factor) * number(given, "attn_factor", 1)
            amplitude = number(given, "attention_factor", usual)
            truncate = flag(given, "truncate", True)
            return replace(self, factor=factor, low_turns=low, high_turns=high, amplitude=amplitude, truncate=truncate)
        return replace(self, factor=factor)


def _yarn_amplitude(given: Settings, factor: float) -> float:
    """Implementations disagree on what `mscale` means without `mscale_all_dim`, so one alone is refused."""
    growth = 0.1 * math.log(max(factor, 1))
    if "mscale" in given and "mscale_all_dim" in given:
        return (1 + growth * number(given, "mscale")) / (1 + growth * number(given, "mscale_all_dim"))
    require(given, mscale=[], mscale_all_dim=[])
    return 1 + growth


def _factors(given: Settings, key: str) -> tuple[float, ...]:
    return tuple(number({key: value}, key) for value in listed(given, key))
