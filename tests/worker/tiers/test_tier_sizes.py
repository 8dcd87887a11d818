"""The tiers' flags are checked, and the host tier stays within the memory that its worker may use."""

from pathlib import Path

import pytest
from servers import launched

from ropeway.kernels.errors import UnsupportedError
from ropeway.worker import host
from ropeway.worker.settings import GIB, WorkerSettings
from ropeway.worker.startup.host_tier import asked_tier_bytes, default_tier_bytes
from ropeway.worker.startup.pool_size import host_tier_bytes
from ropeway.worker.startup.preparation import prepare


@pytest.mark.parametrize(
    ("settings", "conflict"),
    [
        (WorkerSettings(kv_disk_gib=1), "--kv-disk-gib needs --kv-disk"),
        (WorkerSettings(kv_disk=Path("kv"), prefix_cache=False), "--kv-disk keeps cached prefixes"),
        (WorkerSettings(kv_host_gib=1, prefix_cache=False), "--kv-host-gib keeps cached prefixes"),
    ],
)
def test_flags_that_contradict_each_other_are_named(settings, conflict):
    assert conflict in settings.conflict()


def test_serve_refuses_host_tiers_that_fit_one_by_one_but_not_together(tiny):
    gib = host.free_memory() / GIB / 2

    with launched("serve", tiny, "--device=cpu", "--workers=4", f"--kv-host-gib={gib}") as server:
        server.logged("over all the workers, but only")
        assert server.process.wait(60) == 1


def test_the_ranks_of_a_worker_share_its_host_tier():
    settings = WorkerSettings(kv_host_gib=3, tensor_parallel_size=2)

    assert asked_tier_bytes(settings, 2 * GIB) == 1.5 * GIB
    with pytest.raises(UnsupportedError, match=r"--kv-host-gib is 3, but only 2\.0 GiB"):
        asked_tier_bytes(settings, GIB)


@pytest.mark.parametrize("gpus", [1, 2, 8])
@pytest.mark.parametrize("limit", [8 * GIB, 128 * GIB, 2048 * GIB])
def test_workers_that_start_at_once_on_every_gpu_leave_most_of_the_memory(gpus, limit):
    assert 0 < gpus * default_tier_bytes(limit, limit, gpus) <= limit / 4
    assert default_tier_bytes(GIB, limit, gpus) <= GIB / 2
    assert default_tier_bytes(-GIB, limit, gpus) == 0


def test_on_a_cpu_a_host_tier_exists_only_when_asked_for_and_comes_out_of_the_kv_pool(tiny, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: GIB // 256)

    def sizes(gib):
        settings = WorkerSettings(device="cpu", kv_host_gib=gib, kernel_check=False)
        prepared = prepare(tiny, settings)
        limits = prepared.runner.limits
        return limits.blocks, host_tier_bytes(prepared.model, limits, settings)

    blocks, tier = sizes(None)
    assert tier == 0
    assert sizes(1 / 1024) == (blocks // 2, GIB // 1024)
    with pytest.raises(UnsupportedError, match="or lower --kv-host-gib"):
        sizes(3 / 1024)
    with pytest.raises(UnsupportedError, match="of host memory is free"):
        sizes(1)
