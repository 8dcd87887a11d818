import psutil
import pytest

from ropeway.worker import host


def cgroup(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text + "\n")
    return folder


@pytest.mark.parametrize(
    "files",
    [{"cpu.max": "150000 100000"}, {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}],
)
def test_threads_follow_the_containers_quota(tmp_path, files):
    assert host.cores(cgroup(tmp_path, files)) == 1


def test_no_limit_is_the_same_as_no_container(tmp_path):
    bare = host.cores(tmp_path)
    unlimited = cgroup(tmp_path, {"cpu.max": "max 100000", "memory.max": "max"})

    assert host.cores(unlimited) == bare
    assert host.free_memory(unlimited) == pytest.approx(psutil.virtual_memory().available, rel=0.2)


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_memory_is_what_the_containers_limit_leaves(tmp_path, name):
    limit = psutil.Process().memory_info().rss + (200 << 20)

    assert host.free_memory(cgroup(tmp_path, {name: str(limit)})) == pytest.approx(200 << 20, rel=0.1)
