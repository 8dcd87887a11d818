"""Fixtures import what they need themselves, because tests/kernels must run with only torch, Triton and pytest."""

import gc
import signal
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

with suppress(ModuleNotFoundError):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


# `pytest -m "not slow"` leaves these out. They start many processes, load real models, or run on Triton.
SLOW_FILES = """
    test_adapter_text test_against_ropeway test_agent_clients test_assembler test_attention_tiles test_chart_fleet
    test_client test_collective_check test_command test_cpu_widths test_cuda_backend test_cuda_builds test_determinism
    test_examples test_exposure
    test_failover test_families test_feature_benchmark test_fleet test_gpu_fallbacks test_gpu_faults
    test_gpu_serving test_gpu_start test_grammar_isolation test_grpc_memory test_image test_install test_kernel_check
    test_kernel_tests_alone test_longrope test_monitoring test_openai_model test_perplexity test_quantized
    test_ranks_and_adapters test_real_model test_router_benchmark test_router_processes test_security
    test_self_attention test_selftest test_serve test_simulator test_soak test_speculation test_split test_steps
    test_random_schemas test_real_schemas test_sweep test_tables test_terminal test_traces
""".split()  # noqa: SIM905


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem in SLOW_FILES or "triton" in item.name:
            item.add_marker(pytest.mark.slow)


def pytest_configure(config):
    """A shell's background job ignores Ctrl-C, and so would every process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--prompts", help="JSON Lines with a list of `turns` in each: a longer check against transformers")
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
