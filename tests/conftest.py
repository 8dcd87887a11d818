import tempfile
from contextlib import ExitStack

import pytest
from checkpoints import save_llama
from hypothesis import settings
from servers import FakeWorker

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--prompts", help="JSON Lines with a list of `turns` in each: a longer check against transformers")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a two-layer random Llama, whose tokens are bytes."""
    folder = tmp_path_factory.mktemp("tiny")
    save_llama(folder)
    return folder


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def fake_worker(stack):
    def start(address=None, **options):
        worker = FakeWorker(address or f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/w", **options)
        stack.callback(worker.stop)
        return worker

    return start
