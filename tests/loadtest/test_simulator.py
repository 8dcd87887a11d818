import gc
import json
import sys
from dataclasses import replace

import pytest

from ropeway.kernels.interface import BLOCK_TOKENS
from ropeway.loadtest.document import to_json
from ropeway.loadtest.settings import Settings
from ropeway.loadtest.simulator import machine
from ropeway.loadtest.simulator.collectives import Collectives
from ropeway.loadtest.simulator.devices import GPUS
from ropeway.loadtest.simulator.errors import SimulationError
from ropeway.loadtest.simulator.fitted import fitted_machine
from ropeway.loadtest.simulator.roofline import roofline_machine
from ropeway.loadtest.simulator.run import Deployment, simulate
from ropeway.loadtest.simulator.shapes import SHAPES, shape_of
from ropeway.loadtest.workload import Recipe
from ropeway.router.settings import RouterSettings
from ropeway.worker.loading.quantization import Quantization
from ropeway.worker.models.architecture import DeltaNet, Experts
from ropeway.worker.scheduling.plan import Plan, Span
from ropeway.worker.settings import WorkerSettings

ROOMY = RouterSettings(max_queued_requests=10_000)


def h100(workers=1, router=ROOMY, **flags):
    settings = WorkerSettings(**flags)
    return Deployment(roofline_machine("8b", SHAPES["8b"], GPUS["h100"], settings), workers, router, settings)


def summary(deployment, clients, **recipe):
    return simulate(deployment, Settings(Recipe(**recipe), clients))["targets"][0]["summary"]


def speed(deployment, clients, **recipe):
    figures = summary(deployment, clients, **recipe)
    assert not figures["failed_requests"]
    return figures["output_tokens_per_second"]


def test_blocks_are_the_kernels_size():
    assert machine.BLOCK_TOKENS == BLOCK_TOKENS


def test_shapes_have_their_models_published_sizes(tmp_path):
    config = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "llama", "head_dim": None}))

    assert shape_of(str(tmp_path)) == SHAPES["8b"]
    assert [f"{shape.weights / 1e9:.3g}" for shape in SHAPES.values()] == ["0.134", "1.24", "3.21", "8.03", "70.6"]


def test_the_roofline_follows_bandwidth_for_decodes_and_arithmetic_for_prefill():
    lone = Plan.of([Span(0, 0)])
    long = Plan.of([Span(0, 100_000)])
    prefill = Plan.of([Span(0, 0, (0,) * 8192, samples=0)])
    full, eight_bit = h100().machine, h100(quantize="int8", kv_dtype="fp8").machine

    assert full.seconds(lone) == pytest.approx(15.0e9 / 3.35e12, rel=0.01)
    assert full.seconds(long) - full.seconds(lone) == pytest.approx(100_000 * 131_072 / 3.35e12)
    assert full.seconds(prefill) == pytest.approx((114.3e12 + 17.6e12) / 989e12, rel=0.01)
    assert eight_bit.seconds(long) == pytest.approx(full.seconds(long) / 2, rel=0.02)
    assert eight_bit.seconds(prefill) == pytest.approx(full.seconds(prefill), rel=0.01)
    assert full.limits.blocks * 16 == pytest.approx((72 * 2**30 - 16.06e9) / 131_072, rel=0.001)
    assert eight_bit.limits.blocks * 16 == pytest.approx((72 * 2**30 - 8.03e9) / 67_584, rel=0.001)


LLAMA_70B = SHAPES["70b"]
WITH_EXPERTS = replace(LLAMA_70B, experts=Experts(8, 2, 1024, tuple(range(80))))
RECURRENT = replace(LLAMA_70B, delta_net=DeltaNet(16, 32, 128, 128, 4, tuple(range(60))))
ONE_DECODE = Plan.of([Span(0, 0)])
PREFILL = Plan.of([Span(0, 0, (0,) * 8192, samples=0)])


def on_ranks(ranks, shape=LLAMA_70B):
    return roofline_machine("70b", shape, GPUS["h100"], WorkerSettings(tensor_parallel_size=ranks))


def test_ranks_divide_the_weights_and_the_cache_until_kv_heads_repeat():
    assert on_ranks(4).limits.pool_tokens == pytest.approx((72 * 2**30 - 141.1e9 / 4) / (327_680 / 4), rel=0.001)
    # Each of the 8 KV heads is on two ranks, and so are its 2.7 GB of weights in all.
    assert on_ranks(16).limits.pool_tokens == pytest.approx((72 * 2**30 - 143.8e9 / 16) / (327_680 / 8), rel=0.001)
    assert 4 * RECURRENT.of_rank(4).delta_net.cache_spec.floats == RECURRENT.delta_net.cache_spec.floats
    assert 4 * WITH_EXPERTS.of_rank(4).weights - WITH_EXPERTS.weights == 3 * 80 * 8 * 8192  # The routers are whole.


def test_ranks_divide_the_time_and_add_their_all_reduces():
    latency = 161 * (7e-6 + 6 * 0.6e-6) + 2 * (7e-6 + 3 * 0.6e-6)
    transfer = 161 * 2 * 3 / 4 * 8192 * 8192 * 2 / 450e9
    alone = roofline_machine("70b", LLAMA_70B, GPUS["h100"], WorkerSettings(kv_cache_tokens=16))

    assert on_ranks(4).seconds(ONE_DECODE) == pytest.approx(alone.seconds(ONE_DECODE) / 4 + latency, rel=0.001)
    assert on_ranks(4).seconds(PREFILL) == pytest.approx(alone.seconds(PREFILL) / 4 + latency + transfer, rel=0.001)


@pytest.mark.parametrize(
    ("shape", "exact", "mean_widths"),
    [
        (LLAMA_70B, True, 8192 + 28_672),
        (
            replace(LLAMA_70B, quantization=Quantization("gptq", "int4", (128,), activation_order=True)),
            False,
            8192 + 28_672,
        ),
        (WITH_EXPERTS, True, 8192 + 2 * 1024),
        (RECURRENT, True, (60 * 4096 + 20 * 8192) / 80 + 28_672),
    ],
)
def test_ranks_that_cannot_sum_gather_four_times_a_layer(shape, exact, mean_widths):
    latency = 322 * (7e-6 + 3 * 1e-6) + (7e-6 + 6 * 1e-6)
    values = 80 * (mean_widths + 2 * 8192) + 2 * 8192 + 2 * 128_256  # A logit is as large as two other values.

    seconds = Collectives(shape, GPUS["l40s"], 4, exact).seconds(ONE_DECODE)

    assert seconds == pytest.approx(latency + 3 / 4 * values * 2 / 32e9)


def test_a_recurrent_model_that_does_not_fit_is_told_of_ranks_too():
    with pytest.raises(SimulationError, match="raise --tensor-parallel-size"):
        on_ranks(1, RECURRENT)


def test_a_fit_on_one_workload_predicts_another_when_the_cost_has_a_knee(tmp_path):
    def seconds(plan):
        return (
            max(0.012, 0.004 + 0.0005 * plan.tokens) + 2e-6 * plan.work.context_tokens + 1e-7 * plan.work.prefill_pairs
        )

    real = h100(max_num_seqs=48, max_num_batched_tokens=256)
    real = replace(real, machine=replace(real.machine, seconds=seconds))
    (tmp_path / "run.json").write_text(to_json(simulate(real, Settings(Recipe(rows=64), 32))))

    fitted = Deployment(fitted_machine(tmp_path / "run.json", WorkerSettings()))

    assert replace(fitted.machine.limits, groups=real.machine.limits.groups) == real.machine.limits
    for clients, prompt in (1, 20), (8, 1000):
        other = {"rows": 8, "prompt_median": prompt, "sigma": 0}
        assert speed(fitted, clients, **other) == pytest.approx(speed(real, clients, **other), rel=0.05)


def test_a_fit_warns_of_batches_larger_than_it_has_seen(tmp_path):
    (tmp_path / "run.json").write_text(to_json(simulate(h100(), Settings(Recipe(rows=4), clients=2))))
    fitted = Deployment(fitted_machine(tmp_path / "run.json", WorkerSettings()))

    same, larger = (simulate(fitted, Settings(Recipe(rows=8, sigma=0), clients))["targets"][0] for clients in (2, 8))

    assert not same["warnings"]
    assert "batches of up to 2, but these average 8" in larger["warnings"][0]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_run_is_dropped_in_silence():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(h100(), Settings(Recipe(rows=8), clients=8), interrupt)
    gc.collect()


def test_a_run_too_short_to_fit_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(to_json(simulate(h100(), Settings(Recipe(rows=1, output_median=2, sigma=0)))))

    with pytest.raises(SimulationError, match="a fit needs"):
        fitted_machine(tmp_path / "run.json", WorkerSettings())


def test_turns_cancels_and_swaps_all_end_and_a_run_repeats_exactly():
    deployment = h100(workers=2, kv_cache_tokens=2048, preemption="swap", max_num_seqs=16)
    recipe = {"rows": 80, "turns": 2, "cancel_share": 0.25, "stop_share": 0.25, "output_median": 150}

    figures = summary(deployment, 32, **recipe)

    assert (figures["completed_requests"], figures["cancelled_requests"]) == (60, 20)
    assert figures["server"]["preemptions"] > 0 < figures["cached_tokens"]
    assert figures == summary(deployment, 32, **recipe)


def gain_over_round_robin(clients, **recipe):
    """Eight workers, with an eighth of an H100's slots, of its token budget and of a 160,000-token pool."""
    flags = {"max_num_seqs": 32, "max_num_batched_tokens": 1024, "kv_cache_tokens": 20_000}
    aware, blind = (h100(8, replace(ROOMY, placement=name), **flags) for name in ("cache-aware", "round-robin"))
    return speed(aware, clients, **recipe) / speed(blind, clients, **recipe)


GROUPS = {"prefix_tokens": 2048, "prompt_median": 128, "output_median": 8, "sigma": 0}


def test_a_saturated_fleet_keeps_each_prefix_where_it_is_cached():
    assert gain_over_round_robin(512, rows=768, prefix_groups=32, **GROUPS) >= 1.9


@pytest.mark.parametrize("clients", [32, 384])
def test_one_prefix_for_all_costs_no_throughput(clients):
    assert gain_over_round_robin(clients, rows=384, prefix_groups=1, **GROUPS) >= 0.97


@pytest.mark.parametrize(
    ("clients", "recipe"),
    [
        (16, {"rows": 16, "prompt_median": 1000}),
        (16, {"rows": 16, "prompt_median": 16, "prefix_groups": 1, "prefix_tokens": 4000}),
        (8, {"rows": 24, "turns": 3, "prompt_median": 200, "prefix_groups": 1, "prefix_tokens": 3000}),
        (24, {"rows": 72, "turns": 3, "prompt_median": 200, "prefix_groups": 1, "prefix_tokens": 1000}),
        (72, {"rows": 72, "prompt_median": 32, "long_share": 0.11, "long_tokens": 4000}),
    ],
)
def test_placement_is_no_worse_than_round_robin(clients, recipe):
    assert gain_over_round_robin(clients, output_median=16, sigma=0, **recipe) >= 1 - 1e-9


def with_tiers(disk_bytes_per_second=50e9, placement="cache-aware", **flags):
    """Two workers, whose pools hold a quarter of the prefixes that their client uses."""
    settings = WorkerSettings(kv_cache_tokens=4096, max_num_batched_tokens=512, **flags)
    device = replace(GPUS["h100"], disk_bytes_per_second=disk_bytes_per_second)
    router = replace(ROOMY, placement=placement)
    deployment = Deployment(roofline_machine("8b", SHAPES["8b"], device, settings), 2, router, settings)
    recipe = Recipe(rows=96, prefix_groups=16, prefix_tokens=2048, prompt_median=16, output_median=2, sigma=0)
    run = json.loads(to_json(simulate(deployment, Settings(recipe, clients=1))))
    return run["hit_rates"], run["targets"][0]["summary"]["output_tokens_per_second"]


def test_a_host_tier_brings_the_hits_to_the_workloads_ceiling():
    alone, slower = with_tiers()
    rates, faster = with_tiers(kv_host_gib=8)

    assert rates["ceiling"] == pytest.approx(80 * 2048 / (96 * 2064))
    assert alone["host"] == alone["disk"] == rates["disk"] == 0
    assert alone["device"] < 0.5 * rates["ceiling"]
    assert rates["device"] + rates["host"] == pytest.approx(rates["ceiling"])
    assert faster > 1.5 * slower


def test_all_workers_load_from_one_folder_at_its_speed_and_within_its_size_and_no_file_is_made(tmp_path):
    flags = {"kv_disk": tmp_path / "blocks", "placement": "round-robin"}
    rates, fast = with_tiers(**flags)
    _, slow = with_tiers(disk_bytes_per_second=20e9, **flags)
    small, _ = with_tiers(kv_disk_gib=1, **flags)

    assert rates["device"] + rates["host"] + rates["disk"] == pytest.approx(rates["ceiling"], rel=0.01)
    assert slow < fast
    assert small["disk"] < 0.5 * rates["disk"]
    assert not list(tmp_path.iterdir())


def test_one_worker_with_room_for_everything_reaches_the_ceiling():
    recipe = Recipe(rows=30, turns=3, prefix_groups=3, prefix_tokens=100, tenant_mix={"a": 1, "b": 1}, output_median=9)

    rates = simulate(h100(), Settings(recipe, clients=1))["hit_rates"]

    assert rates["device"] == rates["ceiling"] > 0.5


def test_weights_hold_while_placement_reorders_each_tenants_requests(tmp_path):
    (tenants := tmp_path / "tenants.toml").write_text("[tenants.a]\nweight = 3")
    recipe = Recipe(rows=800, prefix_groups=16, prefix_tokens=64, prompt_median=8, output_median=8, sigma=0)
    deployment = h100(4, replace(ROOMY, tenants=tenants), max_num_seqs=8)

    run = simulate(deployment, Settings(replace(recipe, tenant_mix={"a": 1, "b": 1}), 800))

    order = sorted(run["targets"][0]["rounds"][0]["requests"], key=lambda each: each["ended"])
    assert sum(each["tenant"] == "a" for each in order[80:480]) == pytest.approx(300, abs=10)


@pytest.mark.parametrize("many_tenants", [False, True])
def test_a_token_costs_no_more_with_ten_times_as_many_waiting(many_tenants):
    """Cost is counted in lines of Python run, which a busy machine does not change."""

    def lines_a_request(waiting):
        tenants = {str(number): 1 for number in range(waiting)} if many_tenants else {}
        settings = Settings(
            Recipe(rows=waiting, prompt_median=70, output_median=2, sigma=0, tenant_mix=tenants), waiting
        )
        deployment = h100(2, replace(ROOMY, max_queued_requests=waiting * 4 // 5), max_num_seqs=2)
        lines = 0

        def count(frame, event, argument):
            nonlocal lines
            lines += 1
            return count

        sys.settrace(lambda frame, *_: count if frame.f_globals["__name__"].startswith(POLICY) else None)
        try:
            done = simulate(deployment, settings)["targets"][0]["summary"]["completed_requests"]
        finally:
            sys.settrace(None)
        return lines / done

    assert lines_a_request(600) < 1.15 * lines_a_request(60)


POLICY = "ropeway.fairness", "ropeway.router", "ropeway.worker"


def test_a_fit_that_is_used_on_much_longer_prompts_says_so(tmp_path):
    (tmp_path / "run.json").write_text(to_json(simulate(h100(), Settings(Recipe(rows=16), 4))))
    fitted = Deployment(fitted_machine(tmp_path / "run.json", WorkerSettings()))

    near, far = (simulate(fitted, Settings(Recipe(rows=4, prompt_median=n), 2)) for n in (96, 4000))

    assert near["targets"][0]["warnings"] == []
    assert "longer prompts" in far["targets"][0]["warnings"][0]


def test_a_pool_too_large_to_simulate_is_refused():
    with pytest.raises(SimulationError, match="--kv-cache-tokens"):
        summary(h100(kv_cache_tokens=10**11), 1)
