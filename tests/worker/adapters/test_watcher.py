"""How a worker follows its adapters' files, and how long it keeps an adapter."""

from pathlib import Path

import pytest
import torch
from adapters import save_adapter
from checkpoints import save_llama
from fake_model import History, run_to_end
from model_oracle import load

from ropeway.kernels.errors import UnsupportedError
from ropeway.protos.errors import StartupError
from ropeway.worker.adapters import sources
from ropeway.worker.adapters.packing import PackedAdapter
from ropeway.worker.adapters.watcher import Watcher
from ropeway.worker.scheduling.sequence import Adapter, Key, Request, Sampling
from ropeway.worker.settings import WorkerSettings


class Files:
    """An adapter's weights are a word here, which is also its digest. Its size is that word's length."""

    def __init__(self, root):
        self.root, self.now, self.hub_is_down = root, 0.0, False

    def write(self, **words):
        for name, word in words.items():
            (self.root / name).mkdir(exist_ok=True)
            (self.root / name / "adapter_config.json").touch()
            (self.root / name / "adapter_model.safetensors").write_text(word)

    def list(self, text):
        (self.root / "adapters.toml").write_text(text)

    def watch(self, *flags, requires_flags=True):
        settings = WorkerSettings(lora=flags, lora_file=self.root / "adapters.toml")
        self.watcher = Watcher(settings, sources.Finder(self._find, requires_flags), self._load, lambda: self.now)
        return self.polled(0)

    def polled(self, times=2):
        for _ in range(times):
            self.watcher.poll()
        catalog = self.watcher.catalog
        return {name: adapter.digest for name, adapter in catalog.adapters.items()}, len(catalog.failures)

    def _find(self, source):
        if self.hub_is_down:
            raise ConnectionError("the hub is down")
        return self.root / source

    def _load(self, folder):
        if (word := (folder / "adapter_model.safetensors").read_text()) == "damaged":
            raise UnsupportedError("it is damaged")
        return PackedAdapter(Adapter(word, len(word), vocab_size=len(word)), [torch.zeros(len(word))])


@pytest.fixture
def files(tmp_path):
    files = Files(tmp_path)
    files.write(a="one", b="two", bad="damaged")
    files.list("")
    return files


def test_one_that_fails_to_load_harms_no_other_and_is_fatal_only_as_a_flag(files, caplog):
    files.list('bad = "bad"\nb = "b"\ngone = "nowhere"')

    assert files.watch("a=a") == ({"a": "one", "b": "two"}, 2)
    files.now += 60
    files.polled()
    assert caplog.text.count("The adapter bad is not served: it is damaged") == 1
    with pytest.raises(UnsupportedError, match="--lora x: it is damaged"):
        files.watch("x=bad")
    assert files.watch("x=bad", requires_flags=False) == ({"b": "two"}, 3), "a restart serves the rest"


def test_changed_files_are_loaded_once_they_are_still_and_bad_ones_leave_the_old_weights(files):
    files.watch("a=a")
    files.watcher.max_size = 7

    files.write(a="three")
    assert files.polled(1) == ({"a": "one"}, 0)
    assert files.polled(1) == ({"a": "three"}, 0)
    for word in ("damaged", "much too large"):
        files.write(a=word)
        assert files.polled() == ({"a": "three"}, 1)
    files.write(a="four")
    assert files.polled() == ({"a": "four"}, 0)


def test_the_file_adds_repoints_and_removes_and_a_bad_one_changes_nothing(files):
    files.watch()

    for text, wanted in [
        ('x = "a"', ({"x": "one"}, 0)),
        ('x = "b"\ny = "a"', ({"x": "two", "y": "one"}, 0)),
        ("x = ", ({"x": "two", "y": "one"}, 1)),
        ("", ({}, 0)),
    ]:
        files.list(text)
        assert files.polled() == wanted


def test_a_folder_beside_the_file_may_come_after_its_line(files):
    files.list('x = "./late"')
    files._find = lambda source: Path(source).resolve(strict=True)
    assert files.watch() == ({}, 1)

    files.write(late="three")
    files.now += 30
    assert files.polled() == ({"x": "three"}, 0)


def test_a_download_that_failed_is_tried_again(files):
    files.list('x = "a"')
    files.hub_is_down = True
    assert files.watch() == ({}, 1)

    files.hub_is_down = False
    assert files.polled() == ({}, 1)
    files.now += 30
    assert files.polled() == ({"x": "one"}, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[adapters]\nx = "a"', "no \\[tables\\]"),
        ('llama-3.1 = "a"', "needs quotes"),
        ('x = ""', "not of the form"),
        ('"two words" = "a"', "cannot name an adapter"),
        ('a = "b"', "--lora has the name a already"),
        ("x = a", "line 1"),
    ],
)
def test_a_bad_file_at_the_start_names_its_fault(files, text, message):
    files.list(text)

    with pytest.raises(StartupError, match=f"adapters.toml.*{message}"):
        files.watch("a=a")


def test_a_file_as_people_save_it_is_read(tmp_path):
    (tmp_path / "f").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n  'Team/SQL-1.5' = 'Sql' # new\r\nhub=\"org/name\"")

    assert sources.from_file(tmp_path / "f") == {"Team/SQL-1.5": "Sql", "hub": "org/name"}
    with pytest.raises(UnsupportedError, match="twice"):
        sources.from_flags(["a=x", "a=y"])


def test_a_stream_ends_on_the_old_weights_which_are_then_freed(tmp_path, monkeypatch):
    """The device has room for one, so another adapter pushes the removed one off it while its request waits."""
    monkeypatch.setattr(Watcher, "start", lambda self: None)
    model = save_llama(tmp_path)
    for seed, name in enumerate("ab"):
        save_adapter(tmp_path / name, model, seed)
    (tmp_path / "f").write_text('a = "a"')
    worker = load(tmp_path, lora=(f"b={tmp_path}/b",), lora_file=tmp_path / "f", max_loras=1)
    engine, registry, pool = worker.engine, worker.adapters, worker.engine.runner.adapters
    digests = registry.take_news().adapters.digests

    def request(number, name):
        key = Key(b"", number)
        return Request(key, (1, 2), 9, Sampling(258), adapter=registry.take(key, digests[name]))

    wanted, history = run_to_end(engine, [request(0, "a")]).outputs[0], History()
    for number, name in enumerate("aba"):
        engine.scheduler.submit(request(number, name))
    history.step(engine)
    (tmp_path / "f").write_text("")
    registry._watcher.poll()
    registry._watcher.poll()
    while not engine.idle:
        registry.refresh(live=engine.scheduler)
        history.step(engine)
    registry.refresh(live=engine.scheduler)

    assert history.outputs[0] == history.outputs[2] == wanted != history.outputs[1]
    assert pool.page_ins == 3
    assert registry.take(Key(b"", 9), digests["a"]) is None
    assert list(pool.weights) == list(registry.take_news().adapters.digests.values()) == [digests["b"]]
