"""Fixtures import what they need themselves, because tests/kernels must run with only torch, Triton and pytest."""

import gc
import os
import signal
import sys
import tempfile
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

with suppress(ModuleNotFoundError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


# `pytest -m "not slow"` leaves these out. They start many processes, load real models, or run on Triton.
SLOW_FILES = """
    test_adapter_text test_against_ropeway test_agent_clients test_assembler test_attention_tiles test_chart_fleet
    test_client test_collective_check test_command test_cpu_widths test_cuda_backend test_cuda_builds test_cuda_encoder
    test_cuda_shared_prefix test_determinism test_embedding_benchmark test_embeddings test_every_combination
    test_examples test_exposure test_failover test_families test_feature_benchmark test_fleet test_gpu_fallbacks
    test_gpu_faults test_gpu_pooling test_gpu_serving test_gpu_start test_grammar_isolation test_grpc_memory
    test_held_blocks test_image test_install test_kernel_check test_kernel_tests_alone test_local test_longrope
    test_models_and_adapters test_monitoring test_multi_token_head test_node_example test_openai_model
    test_peer_benchmark test_perplexity test_pipeline test_pooling test_pooling_callers test_pooling_inputs
    test_pooling_kernel_check test_pooling_models test_pooling_worker test_quantized test_random_schemas
    test_ranks_and_adapters test_real_model test_real_pooling_models test_real_schemas test_router_benchmark
    test_router_processes test_security test_self_attention test_selftest test_serve test_serve_models
    test_several_models test_simulator test_soak test_speculation test_split test_steps test_sweep test_tables
    test_terminal test_tiers_served test_traces test_upgrade test_fp4_checkpoints
    test_image_benchmark test_real_towers test_towers
    test_image_prompts test_images_served test_terminal test_tiers_served test_traces test_upgrade
    test_gpu_faults test_gpu_images test_gpu_pooling test_gpu_serving test_gpu_start test_grammar_isolation
    test_grpc_memory test_held_blocks test_image test_image_serving test_install test_kernel_check
    test_kernel_tests_alone test_local test_longrope test_models_and_adapters test_monitoring test_multi_token_head
    test_node_example test_openai_model test_peer_benchmark test_perplexity test_pipeline test_pooling
    test_pooling_callers test_pooling_inputs test_pooling_kernel_check test_pooling_models test_pooling_worker
    test_quantized test_random_schemas test_ranks_and_adapters test_real_model test_real_pooling_models
    test_real_schemas test_router_benchmark test_router_processes test_security test_self_attention test_selftest
    test_serve test_serve_models test_several_models test_simulator test_soak test_speculation test_split test_steps
    test_sweep test_tables test_terminal test_tiers_served test_traces test_upgrade
""".split()  # noqa: SIM905

# The README's command leaves these out, and `.ci/run` runs them after it. They take the longest and break the least.
# Each file has patterns for its tests' names.
COSTLY = {
    # Compiling from nothing.
    "test_assembler": ["*"],
    "test_cpu_arm": ["*"],
    "test_cpu_widths": ["*"],
    "test_cuda_builds": ["*"],
    "test_install": ["*_serves_from_outside_the_checkout"],
    "test_kernel_tests_alone": ["*_with_only_torch_*"],
    # Whole models and long inputs in Triton's interpreter, and the checks of a GPU's own checks.
    "test_cuda_encoder": ["test_attention_*True*"],
    "test_families": ["test_triton_*"],
    "test_gpu_fallbacks": ["*"],
    "test_gpu_pooling": ["*"],
    "test_gpu_serving": ["test_the_gpu_path_*", "test_a_fallback_*", "test_an_exact_gpu_*"],
    "test_gpu_start": ["*"],
    "test_kernel_check": ["test_at_a_gpu_s_length_*", "test_sound_triton_*", "*_at_real_shapes"],
    "test_pooling_kernel_check": ["test_a_gpu_serves_*"],
    "test_kernels": ["test_a_position_is_the_same_*triton*"],
    "test_multi_token_head": ["test_triton_*"],
    "test_recurrent": ["test_the_chunked_form_matches_*"],
    "test_selftest": ["*"],
    "test_towers": ["test_triton_*"],
    # Restarts of real processes under load.
    "test_adapter_text": ["*_is_killed"],
    "test_collective_check": ["*_that_hangs_*"],
    "test_failover": ["test_32_streams_*", "*_behind_haproxy_*"],
    "test_local": ["test_a_notebook_*", "test_a_batch_*"],
    "test_ranks_and_adapters": ["test_a_rank_that_fails_*"],
    "test_router_processes": ["test_losing_a_process_*"],
    "test_serve_models": ["*_gives_alone", "test_killing_*", "test_a_server_none_*"],
    "test_soak": ["*"],
    "test_speculation": ["test_streams_move_*"],
    "test_upgrade": ["test_under_load_*"],
    "test_tiers_served": ["*"],
    # Whole deployments, large inputs, and long runs of real models.
    "test_agent_clients": ["*_limit_is_lowered_to_what_fits_*"],
    "test_chart_fleet": ["*"],
    "test_chart_upgrade": ["*"],
    "test_determinism": ["test_the_real_model_*"],
    "test_every_combination": ["*-2?", "*-2-flags*"],  # These have two ranks.
    "test_examples": ["test_an_example_runs*"],
    "test_gpu_images": ["*"],
    "test_grpc_memory": ["*"],
    "test_image": ["*_passes_its_health_check"],
    "test_images_served": ["*"],
    "test_image_serving": ["*-2-flags*"],  # These have two ranks.
    "test_models_and_adapters": ["*"],
    "test_monitoring": ["*"],
    "test_real_model": ["test_gpt2_*", "test_the_larger_*"],
    "test_real_pooling_models": ["*"],
    "test_real_schemas": ["*"],
    "test_real_towers": ["test_smolvlm_*"],
    "test_retrieval_guide": ["*"],
    "test_split": ["test_four_ranks_*", "test_a_quantised_checkpoint_*", "*_in_triton*"],
    # The benchmarks.
    "test_embedding_benchmark": ["*"],
    "test_feature_benchmark": ["*"],
    "test_image_benchmark": ["*"],
    "test_perplexity": ["*"],
    "test_router_benchmark": ["*"],
    "test_sweep": ["*"],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_costly = any(fnmatchcase(item.name, pattern) for pattern in COSTLY.get(item.path.stem, ()))
        if is_costly:
            item.add_marker(pytest.mark.costly)
        if is_costly or item.path.stem in SLOW_FILES or "triton" in item.name:
            item.add_marker(pytest.mark.slow)
        if _is_interpreted(item):
            item.add_marker(pytest.mark.interpreted)


def _is_interpreted(item):
    """A kernel's own test in Triton's interpreter starts no server and reads no clock, so it can wait for a core."""
    uses_triton = "triton" in item.name or item.path.stem.startswith("test_cuda_")
    return item.path.parent.name == "kernels" and item.path.stem != "test_cuda_builds" and uses_triton


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The tests start hundreds of processes, and compiling the sources again would be a fifth of each server's start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    gc.set_threshold(20_000)  # At Python's own 700, collecting is a twentieth of an import or a kernel's compilation.
    if config.getoption("numprocesses", None):
        # The idle threads of torch and numpy spin, on the core that another test process needs.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--prompts", help="JSON Lines with a list of `turns` in each: a longer check against transformers")
    parser.addoption("--large-models", action="store_true", help="Also download and check models of 1B and more")
    parser.addoption(
        "--chat-templates",
        type=Path,
        default=Path(__file__).parents[2] / "shared/data/templates",
        help="A folder of models' own .jinja files, under which histories and calls are checked too if it exists",
    )
    # pyproject.toml configures two plugins. Where one is missing, its settings are accepted and do nothing.
    if not pluginmanager.has_plugin("xdist"):
        parser.addoption("--dist", help="Ignored without pytest-xdist")
        parser.addoption("--no-loadscope-reorder", action="store_true", help="Ignored without pytest-xdist")
    if not pluginmanager.has_plugin("timeout"):
        parser.addini("timeout", "Ignored without pytest-timeout")


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Fake workers are threads of this process, and a collection that walks all of torch would look like a hang."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a two-layer random Llama, whose tokens are bytes."""
    from checkpoints import save_llama

    folder = tmp_path_factory.mktemp("tiny")
    save_llama(folder)
    return folder


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def text_only(tmp_path):
    """A model folder with no weights, for routers in front of fake workers."""
    from checkpoints import edit_json, save_byte_tokenizer

    save_byte_tokenizer(tmp_path)
    edit_json(tmp_path / "config.json", max_position_embeddings=100_000)
    return tmp_path


@pytest.fixture
def fake_worker(stack, text_only):
    from servers import FakeWorker

    def start(address=None, folder=text_only, **options):
        address = address or f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/w"
        worker = FakeWorker(address, folder, **options)
        stack.callback(worker.stop)
        return worker

    return start


@pytest.fixture
def router(stack, text_only):
    from servers import running

    def start(*workers, flags=(), tenants=None):
        if tenants is not None:
            (text_only / "tenants.toml").write_text(tenants)
            flags = [*flags, "--tenants", text_only / "tenants.toml"]
        addresses = [f"--worker-address={worker.address}" for worker in workers]
        return stack.enter_context(running("router", text_only, *addresses, *flags))

    return start


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    from fake_fleet import fake_fleet

    with fake_fleet(tmp_path_factory.mktemp("model")) as fleet:
        yield fleet
