"""Real servers with a host tier or a folder, which are killed, or whose folder is damaged, full or hanging.

A worker stops loading once four loads have been slower than computing, as a tiny model's may be, so none gets more.
"""

import hashlib
import os
import random
import shutil
import signal
import time

import pytest
from checkpoints import edit_weights
from servers import ROPEWAY, Answer, eventually, launched, running
from small_disk import on_a_small_disk

from ropeway.protos import inference_pb2 as api

FLAGS = "--device=cpu", "--threads=1", "--no-kernel-check"
BLOCKS = 20
CACHED = 16 * BLOCKS
# While the file `hang` exists, the calls that it names wait, as they do on a network file system that is gone.
HANG = """
import os, pathlib, time

switch = pathlib.Path(__file__).with_name("hang")

def hanging(call):
    def wait_and_call(*arguments, **options):
        if "dir_fd" in options or call.__name__ == "readv":
            while switch.exists() and call.__name__ in switch.read_text():
                switch.with_name("reached").touch()
                time.sleep(0.02)
        return call(*arguments, **options)
    return wait_and_call

os.stat, os.open, os.utime, os.readv = map(hanging, (os.stat, os.open, os.utime, os.readv))
"""


def prompt(seed):
    return list(random.Random(seed).randbytes(CACHED + 5))


def ask(server, seed, **fields):
    fields = {"max_tokens": 8, "temperature": 1, "seed": seed, "top_logprobs": 2, "ignore_eos": True} | fields
    return server.generate(prompt(seed), **fields)


def bits(answer):
    return answer.tokens, answer.logprobs


def cached(answer):
    return answer.finish.usage.cached_prompt_tokens


def files(folder):
    return set(folder.rglob("*.kv"))


def written(server, folder, seed, ranks=1, **fields):
    """Returns an answer and the files of its prompt."""
    before = files(folder)
    answer = ask(server, seed, **fields)
    eventually(lambda: len(files(folder) - before) == ranks * BLOCKS)
    return answer, sorted(files(folder) - before)


def workers_of(server):
    return server.stub.GetStatus(api.GetStatusRequest()).workers


def kill_the_worker(server):
    """Waits until `serve` has started the next."""
    [old] = workers_of(server)
    server.workers()[0].kill()
    eventually(lambda: any(each.instance != old.instance for each in workers_of(server)), seconds=120)


@pytest.fixture
def hangable(tmp_path):
    """The environment of a process whose folder can hang."""
    (tmp_path / "sitecustomize.py").write_text(HANG)
    return os.environ | {"PYTHONPATH": str(tmp_path)}


def test_after_a_kill_a_tenant_s_sound_blocks_are_loaded_and_all_others_are_computed(tiny, tmp_path):
    damages = {
        1: lambda data: data[:-1],
        2: lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        3: lambda data: data[:8] + b"\2" + data[9:],  # Another format version.
    }
    with running("serve", tiny, *FLAGS, f"--kv-disk={tmp_path}") as server:
        sound, _ = written(server, tmp_path, 0, tenant="kept")
        removed, _ = written(server, tmp_path, 4, tenant="removed", cache_salt="pepper")
        computed = {}
        for seed, damage in damages.items():
            computed[seed], paths = written(server, tmp_path, seed)
            victim = paths[0]
            victim.write_bytes(damage(victim.read_bytes()))
        shutil.rmtree(next(tmp_path.glob(f"*/{hashlib.sha256(b'tenant removed').hexdigest()[:32]}")))

        kill_the_worker(server)

        for stranger in [{"tenant": "other"}, {"tenant": "kept", "cache_salt": "pepper"}]:
            assert cached(ask(server, 0, **stranger)) == 0
        loaded = ask(server, 0, tenant="kept")
        assert (cached(loaded), bits(loaded)) == (CACHED, bits(sound))
        again = ask(server, 4, tenant="removed", cache_salt="pepper")
        assert (cached(again), bits(again)) == (0, bits(removed))
        for seed, expected in computed.items():
            answer = ask(server, seed)
            assert cached(answer) < CACHED
            assert bits(answer) == bits(expected)
        assert "is damaged" in server.log
        eventually(lambda: len(files(tmp_path)) == 7 * BLOCKS)  # The damaged ones are written again.


def test_a_server_with_other_weights_loads_nothing_from_the_same_folder(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    edit_weights(other, lambda tensors: tensors["model.embed_tokens.weight"].mul_(2))

    for model in (tiny, other):
        with running("serve", model, *FLAGS, f"--kv-disk={tmp_path}") as server:
            answer, _ = written(server, tmp_path, 0)
            assert cached(answer) == 0


def test_two_ranks_load_from_the_host_and_from_the_folder_only_what_both_have(tiny, tmp_path):
    tiers = f"--kv-disk={tmp_path}", "--kv-host-gib=0.01", f"--kv-cache-tokens={CACHED + 16}"
    with running("serve", tiny, *FLAGS, *tiers, "--tensor-parallel-size=2") as server:
        whole, _ = written(server, tmp_path, 0, ranks=2)
        partial, paths = written(server, tmp_path, 1, ranks=2)
        from_host = ask(server, 0)
        assert (cached(from_host), bits(from_host)) == (CACHED, bits(whole))
        paths[0].unlink()

        kill_the_worker(server)

        from_disk = ask(server, 0)
        assert (cached(from_disk), bits(from_disk)) == (CACHED, bits(whole))
        answer = ask(server, 1)
        assert cached(answer) < CACHED
        assert bits(answer) == bits(partial)


def test_a_stream_whose_worker_is_killed_loads_its_blocks_on_another(tiny, tmp_path):
    fields = {"max_tokens": 3000, "temperature": 1, "seed": 1, "top_logprobs": 0, "ignore_eos": True}
    with running("serve", tiny, *FLAGS, f"--kv-disk={tmp_path}", "--workers=2") as server:
        call = server.start(prompt(0), **fields)
        first = next(call)
        eventually(lambda: len(files(tmp_path)) > BLOCKS)
        [busy] = [each.address for each in workers_of(server) if each.running]
        [victim] = [each for each in server.workers() if busy in each.cmdline()]

        victim.kill()

        moved = Answer([first, *call])
        assert moved.finish.timings.migrations == 1
        assert 0 < sum(each.totals.prefill_tokens for each in workers_of(server)) < CACHED
        assert bits(moved) == bits(server.generate(prompt(0), cache_salt="computed afresh", **fields))


def test_a_full_disk_fails_no_request(tiny, tmp_path):
    command = [*on_a_small_disk(tmp_path, 1 << 16), *ROPEWAY]
    pool = f"--kv-cache-tokens={CACHED + 16}"
    with running("serve", tiny, *FLAGS, f"--kv-disk={tmp_path}", pool, command=command) as server:
        first = [bits(ask(server, seed)) for seed in range(4)]
        server.logged("No space left")

        assert [bits(ask(server, seed)) for seed in range(4)] == first
        assert server.log.count("No space left") == 1


def test_a_request_that_is_cancelled_while_it_loads_gives_its_blocks_back(tiny, tmp_path, hangable):
    pool = f"--kv-cache-tokens={CACHED + 16}"
    with running("serve", tiny, *FLAGS, f"--kv-disk={tmp_path}", pool, env=hangable) as server:
        computed = [written(server, tmp_path, seed)[0] for seed in range(2)]
        kill_the_worker(server)
        (tmp_path / "hang").write_text("readv")
        call = server.start(prompt(0), max_tokens=8)
        eventually((tmp_path / "reached").exists)

        call.cancel()

        needs_the_whole_pool = ask(server, 1)
        (tmp_path / "hang").unlink()  # The read ends only now, when its blocks are another's.
        assert bits(needs_the_whole_pool) == bits(computed[1])
        assert [bits(ask(server, seed)) for seed in (1, 0)] == [bits(computed[1]), bits(computed[0])]
        eventually(lambda: workers_of(server)[0].kv_usage == 0)


def test_a_folder_that_hangs_stops_no_stream_no_request_and_no_exit(tiny, tmp_path, hangable):
    address = f"ipc://{tmp_path}/w"
    with (
        launched("worker", tiny, *FLAGS, f"--listen={address}", f"--kv-disk={tmp_path}", env=hangable) as worker,
        running("router", tiny, f"--worker-address={address}") as server,
    ):
        expected, _ = written(server, tmp_path, 0)
        (tmp_path / "hang").write_text("stat open utime readv")

        answers = [ask(server, 0, cache_salt=str(salt)) for salt in range(10)]
        stream = server.generate("a stream", max_tokens=1000, ignore_eos=True)

        assert (tmp_path / "reached").exists()
        assert [bits(each) for each in answers] == [bits(expected)] * 10
        assert len(stream.tokens) == 1000
        assert len(files(tmp_path)) == BLOCKS
        began = time.monotonic()
        worker.process.send_signal(signal.SIGTERM)
        assert worker.process.wait(20) == 0
        assert time.monotonic() - began < 10
