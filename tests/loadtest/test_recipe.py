"""Generated workloads, what the flags make of them, and their prompts."""

import json
import statistics
from collections import Counter

import numpy as np
import pytest

from ropeway.loadtest.prompts import POOL_TOKENS, Prompts
from ropeway.loadtest.workload import Recipe, Row, Segment, WorkloadError, build_workload, generate_workload


def built(**flags):
    return build_workload(Recipe(**flags)).rows


def test_generated_lengths_have_the_stated_medians_and_bounds():
    rows = generate_workload(10_000).rows
    prompts, outputs = [row.prompt_tokens for row in rows], [row.output_tokens for row in rows]

    assert (statistics.median(prompts), statistics.median(outputs)) == pytest.approx((96, 72), rel=0.04)
    assert (max(prompts), max(outputs)) == (512, 320)
    assert min(row.output_tokens for row in generate_workload(output_median=1).rows) == 1


def test_a_seed_fixes_the_generated_rows_whatever_their_number():
    assert generate_workload(50, seed=1).rows[:5] == generate_workload(5, seed=1).rows
    assert generate_workload(5, seed=1).rows != generate_workload(5, seed=2).rows


def test_no_flags_give_the_workload_that_ropeway_workload_writes():
    assert built() == generate_workload().rows


@pytest.mark.parametrize("burstiness", [0, 1, 3])
def test_arrivals_have_the_stated_rate_and_burstiness(burstiness):
    gaps = np.diff([row.arrival for row in built(rows=10_000, rate=50, burstiness=burstiness)])

    assert gaps.mean() == pytest.approx(1 / 50, rel=0.1)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness, rel=0.1, abs=1e-6)


def test_a_seed_fixes_every_draw_and_one_flag_does_not_disturb_another():
    flags = {"rate": 2, "cancel_share": 0.5, "prefix_groups": 3}

    assert built(**flags) == built(**flags)
    assert built(**flags, sigma=0) != built(**flags, sigma=0, workload_seed=1)
    assert [row.arrival for row in built(**flags)] == [2 * (row.arrival or 0) for row in built(rate=4)]


def test_shares_are_exact_even_in_a_small_workload():
    mix = {"a": 3, "b": 1}
    rows = built(rows=20, sigma=0, long_share=0.1, stop_share=0.25, cancel_share=0.15, tenant_mix=mix)

    assert Counter(row.prompt_tokens for row in rows) == {96: 18, 2048: 2}
    assert Counter(row.tenant for row in rows) == {"a": 15, "b": 5}
    assert (sum(row.stops_early for row in rows), sum(row.cancels for row in rows)) == (5, 3)
    assert {row.max_tokens for row in rows} == {72}


def test_a_later_turn_holds_the_one_before_and_has_no_time_of_its_own():
    workload = build_workload(Recipe(rows=5, sigma=0, turns=3, prefix_groups=2, prefix_tokens=100, rate=1))

    assert [row.prompt_tokens for row in workload.rows] == [196, 364, 532, 196, 364]
    assert [row.arrival is None for row in workload.rows] == [False, True, True, False, True]
    assert workload.conversations() == [range(3), range(3, 5)]


def test_a_replay_scales_times_lengths_and_prefixes(tmp_path):
    lines = [{"timestamp": ms, "input_length": 1200, "output_length": 40, "hash_ids": [0, 1, 2]} for ms in (0, 4000)]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))

    rows = built(workload=path, replay=True, time_scale=0.5, length_scale=0.25, prompt_max=200)

    assert rows[1] == Row(200, 10, arrival=2, prefix=(Segment(0, 128), Segment(1, 72)))
    with pytest.raises(WorkloadError, match="--turns needs a workload of plain lengths"):
        built(workload=path, turns=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"replay": True}, "--replay needs a --workload"),
        ({"time_scale": 2}, "--time-scale needs --replay"),
        ({"burstiness": 2}, "--burstiness needs --rate"),
        ({"stop_share": 0.6, "cancel_share": 0.6}, "more than 1"),
        ({"prefix_groups": 1, "prefix_tokens": 1_000_000}, "the limit is 1000000"),
        ({"tenant_mix": {"a\nb": 1}}, "tenant is"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(WorkloadError, match=message):
        built(**flags)


def test_prompts_stay_in_range_and_share_no_first_token_until_the_range_is_used_up():
    def round_of(seed, first):
        prompts = Prompts(range(100, 200), seed, first)
        return [prompts.tokens(index, Row(6, 1)) for index in range(50)]

    two_rounds = round_of(seed=1, first=0) + round_of(seed=1, first=50)

    assert sorted(prompt[0] for prompt in two_rounds) == list(range(100, 200))
    assert all(100 <= token < 200 for prompt in two_rounds for token in prompt)
    assert round_of(seed=1, first=0) == two_rounds[:50] != round_of(seed=2, first=0)


def test_prompts_share_just_their_common_segments_and_only_within_a_round():
    prompts, next_round = Prompts(range(30_000), 0), Prompts(range(30_000), 0, first=9)
    row = Row(POOL_TOKENS * 2, 1, prefix=(Segment(0, 30), Segment(1, 20)))
    prompt = prompts.tokens(0, row)

    def shared(*prefix, source=prompts):
        return np.equal(prompt[:80], source.tokens(1, Row(80, 1, prefix=prefix))).argmin()

    assert len(prompt) == row.prompt_tokens
    assert shared(*row.prefix) == 50
    assert shared(Segment(0, 30), Segment(2, 20)) == 30
    assert shared(Segment(0, 12)) == 12
    assert shared(*row.prefix, source=next_round) == 0
