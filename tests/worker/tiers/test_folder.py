"""The folder behind --kv-disk gives back what was written or nothing, and stays private and within its size."""

import hashlib
import os
import random
import shutil
import stat
import subprocess
import sys
import threading

import pytest
from small_disk import on_a_small_disk

from ropeway.fairness.queue import SchedulingInfo
from ropeway.kernels.errors import UnsupportedError
from ropeway.worker.tiers import folder_access, folder_format
from ropeway.worker.tiers.folder import BlockFolder

SCOPE = "tenant acme"
BLOCK = 8000  # With its header, it takes two pages.
PAGES = 8192
PRIVATE = f"blocks-{os.geteuid()}"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another user")


def key(number):
    return number.to_bytes(16)


def block(number):
    return random.Random(number).randbytes(BLOCK)


def write(folder, number, scope=SCOPE):
    return folder.write(scope, key(number), memoryview(block(number)))


def read(folder, number, scope=SCOPE):
    into = bytearray(BLOCK)
    return bytes(into) if folder.read(scope, key(number), memoryview(into)) else None


def files(root):
    return list(root.rglob("*.kv"))


def held(folder, numbers):
    return [number for number in numbers if folder.has(SCOPE, key(number))]


def after_the_sweeps():
    for thread in threading.enumerate():
        if thread.name == "kv-disk-sweep":
            thread.join()


@pytest.fixture
def opened(tmp_path, stack):
    def open_folder(identity="weights", blocks=1000, root=tmp_path):
        folder = BlockFolder(root, identity, blocks * PAGES)
        stack.callback(folder.close)
        return folder

    return open_folder


def test_a_block_comes_back_only_under_its_own_identity_scope_and_key(opened):
    assert write(opened(), 1)

    later = opened()
    assert later.has(SCOPE, key(1))
    assert read(later, 1) == block(1)
    assert read(later, 2) is None
    assert read(later, 1, "tenant other") is None
    assert read(opened("other weights"), 1) is None
    assert not opened("other weights").has(SCOPE, key(1))


def test_any_damage_is_a_miss_which_the_next_write_mends_and_is_logged_once(opened, tmp_path, caplog):
    folder = opened()
    write(folder, 1)
    [path] = files(tmp_path)
    sound = path.read_bytes()
    places = [*range(folder_format.HEADER_BYTES + 1), len(sound) // 2, len(sound) - 1]
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in places]

    for damaged in [b"", sound[:10], sound[:-1], sound + b"\0", bytes(len(sound)), *flipped]:
        path.write_bytes(damaged)
        assert read(folder, 1) is None
        assert write(folder, 1)
        assert read(folder, 1) == block(1)

    assert len(caplog.records) == 1
    assert "damaged" in caplog.text
    assert "acme" not in caplog.text


@pytest.mark.parametrize("other", ["identity", "scope", "key", "version"])
def test_a_sound_file_under_another_s_name_is_a_miss(opened, tmp_path, monkeypatch, other):
    folder = opened()
    write(folder, 1)
    [own] = files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(folder_format, "VERSION", folder_format.VERSION + (other == "version"))
        writer = opened("other weights") if other == "identity" else folder
        write(writer, 2 if other == "key" else 1, "tenant other" if other == "scope" else SCOPE)
    [foreign] = set(files(tmp_path)) - {own}

    foreign.rename(own)

    assert read(folder, 1) is None


def test_a_reader_never_sees_part_of_what_several_write_at_once(opened, tmp_path, caplog):
    seen = []

    def write_and_read(folder):
        for number in range(100):
            write(folder, number)
            seen.append(read(folder, number) == block(number))

    threads = [threading.Thread(target=write_and_read, args=[opened()]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert seen == [True] * 400
    assert len(list(files(tmp_path)[0].parent.iterdir())) == 100
    assert not caplog.records


def test_what_a_killed_writer_leaves_is_a_miss_and_ages_out(opened, tmp_path):
    script = f"""
import os, pathlib, signal
from ropeway.worker.tiers.folder import BlockFolder
folder = BlockFolder(pathlib.Path({str(tmp_path)!r}), "weights", 1 << 20)
os.rename = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
folder.write({SCOPE!r}, {key(0)!r}, memoryview(bytes({BLOCK})))
"""
    subprocess.run([sys.executable, "-c", script], check=False)
    [left] = tmp_path.rglob("*.kv.*")
    folder = opened(blocks=10)

    assert read(folder, 0) is None
    for number in range(1, 16):
        assert write(folder, number)
    assert not left.exists()


def test_writers_with_other_weights_keep_one_limit_together_and_the_stale_go_first(opened, tmp_path):
    stale = opened("stale", blocks=60)
    for number in range(20):
        write(stale, number)
    writers = [opened(f"weights {index}", blocks=60) for index in range(3)]

    for number in range(90):
        assert write(writers[number % 3], number)
        assert len(files(tmp_path)) <= 60

    assert held(stale, range(20)) == []
    assert all(held(writers[number % 3], [number]) for number in range(50, 90))


def test_a_block_that_is_read_or_written_again_outlasts_newer_ones(opened):
    folder = opened(blocks=20)
    for number in range(15):
        write(folder, number)
    read(folder, 0)
    write(folder, 1)
    for number in range(15, 23):
        write(folder, number)

    assert held(folder, range(4)) == [0, 1]


def test_a_prefix_loses_its_last_blocks_first(opened):
    folder = opened(blocks=20)
    for number in range(15):
        write(folder, number)
    folder.touch(SCOPE, [key(number) for number in range(15)])
    for number in range(100, 108):
        write(folder, number)
    after_the_sweeps()

    left = held(folder, range(15))
    assert 0 < len(left) < 15
    assert left == list(range(len(left)))


def test_a_sweep_removes_no_file_but_its_own(opened, tmp_path):
    folder = opened(blocks=10)
    write(folder, 0)
    tenant = files(tmp_path)[0].parent
    elsewhere = tmp_path / ("a" * 32)
    elsewhere.mkdir()
    others = [tmp_path / "notes", tenant / "notes.kv", tenant.parent / "notes", elsewhere / f"{'b' * 32}.kv"]
    for path in others:
        path.write_bytes(bytes(BLOCK))
        os.utime(path, (0, 0))
    links = [tenant.parent / elsewhere.name, tenant / others[-1].name]
    links[0].symlink_to(elsewhere)
    links[1].symlink_to(others[-1])

    for number in range(1, 16):
        write(folder, number)

    assert held(folder, [0]) == []
    assert all(path.exists() for path in others + links)


def test_an_entry_that_would_empty_the_folder_is_not_kept(opened, caplog):
    folder = opened(blocks=10)
    write(folder, 0)

    assert not folder.write(SCOPE, key(1), memoryview(bytes(9 * BLOCK)))
    assert held(folder, [0, 1]) == [0]
    assert "--kv-disk-gib" in caplog.text


def test_removing_a_tenant_s_folder_removes_its_salted_blocks_and_no_others(opened, tmp_path):
    folder = opened()
    tenants = [SchedulingInfo("acme"), SchedulingInfo("../other"), SchedulingInfo("b", cache_group="acme")]
    scopes = [each.salted(salt).cache_scope for each in tenants for salt in ("", "pepper", "../\0")]
    for scope in scopes:
        write(folder, 1, scope)
    assert len(files(tmp_path)) == len(scopes)

    shutil.rmtree(tmp_path / PRIVATE / hashlib.sha256(b"tenant acme").hexdigest()[:32])

    assert [folder.has(scope, key(1)) for scope in scopes] == [False] * 3 + [True] * 6
    assert write(folder, 1)


def test_a_folder_that_vanishes_is_made_again(opened, tmp_path):
    root = tmp_path / "kv"
    folder = opened(root=root)
    write(folder, 1)
    after_the_sweeps()
    shutil.rmtree(root)
    assert read(folder, 1) is None

    root.write_text("in the way")
    assert not write(folder, 1)
    root.unlink()
    assert write(folder, 1)
    assert read(opened(root=root), 1) == block(1)


def test_a_folder_that_hangs_at_the_start_is_used_once_it_answers(opened, monkeypatch, caplog):
    write(opened(), 1)
    answering = threading.Event()
    mkdir = os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda *arguments, **options: answering.wait() and mkdir(*arguments, **options))
    monkeypatch.setattr(folder_access, "_OPEN_SECONDS", 0.05)

    folder = opened()

    assert "does not answer" in caplog.text
    assert read(folder, 1) is None
    answering.set()
    assert write(folder, 2)
    assert (read(folder, 1), read(folder, 2)) == (block(1), block(2))


def test_a_full_disk_refuses_a_block_and_then_makes_room(tmp_path):
    script = f"""
import pathlib, time
from ropeway.worker.tiers.folder import BlockFolder
root = pathlib.Path({str(tmp_path)!r})
folder = BlockFolder(root, "weights", 1 << 30)
data = memoryview(bytes(50_000))
number = 0
while folder.write("", bytes([number]), data):
    number += 1
assert number > 10 and not folder.has("", bytes([number])) and not list(root.rglob("*.kv.*"))
assert BlockFolder(root, "weights", 1 << 30).read("", bytes([number - 1]), memoryview(bytearray(50_000)))
while not folder.write("", bytes([number]), data):
    time.sleep(0.01)
assert not folder.has("", bytes([0]))
"""
    command = [*on_a_small_disk(tmp_path, 1 << 20), sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)

    assert result.returncode == 0, result.stderr
    assert result.stderr.count("No space left") == 1


def test_only_workers_that_can_load_each_others_entries_give_the_folder_one_name(opened, tmp_path):
    name = opened(root=tmp_path / "kv").name
    (tmp_path / "mounted").symlink_to(tmp_path / "kv")

    assert opened(root=tmp_path / "mounted").name == name
    assert opened(root=tmp_path / "other").name != name
    assert opened(root=tmp_path / "kv", identity="other weights").name != name


def test_nothing_in_the_folder_is_open_to_others_whatever_the_umask(opened, tmp_path, stack):
    stack.callback(os.umask, os.umask(0))
    root = tmp_path / "kv"
    write(opened(root=root), 1)
    after_the_sweeps()

    modes = {stat.S_IMODE(path.stat().st_mode) for path in [root, *root.rglob("*")]}
    assert modes == {0o700, 0o600}


def test_a_volume_that_kubernetes_opened_to_its_group_is_closed_again(opened, tmp_path):
    write(opened(), 1)
    tmp_path.chmod(0o2777)
    (tmp_path / PRIVATE).chmod(0o2770)

    assert read(opened(), 1) == block(1)
    assert stat.S_IMODE((tmp_path / PRIVATE).stat().st_mode) == 0o700


def test_a_link_that_replaces_the_folder_later_gets_no_block(opened, tmp_path):
    folder = opened()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / PRIVATE).rename(tmp_path / "moved")
    (tmp_path / PRIVATE).symlink_to(tmp_path / "elsewhere")

    write(folder, 1)

    assert files(tmp_path / "elsewhere") == []


def readable_by_all(root):
    (root / PRIVATE).mkdir()
    (root / PRIVATE).chmod(0o755)


def inside_of_another_user(root):
    (root / PRIVATE).mkdir(0o700)
    os.chown(root / PRIVATE, 1234, 1234)


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda root: root.chmod(0o777), "any user can write to it"),
        (readable_by_all, "has the mode 755"),
        (lambda root: (root / PRIVATE).symlink_to(root), "is a symbolic link"),
        (lambda root: (root / PRIVATE).touch(), "File exists"),
        pytest.param(lambda root: os.chown(root, 1234, 1234), "it belongs to user 1234", marks=as_root),
        pytest.param(inside_of_another_user, f"{PRIVATE} belongs to user 1234", marks=as_root),
    ],
)
def test_a_folder_that_is_not_private_is_refused_with_the_cause(tmp_path, prepare, cause):
    prepare(tmp_path)

    with pytest.raises(UnsupportedError, match=f"--kv-disk {tmp_path}: .*{cause}"):
        BlockFolder(tmp_path, "weights", 1 << 20)
