import time

import pytest
from fake_dispatch import Rig
from prometheus_client.parser import text_string_to_metric_families

from ropeway.router.auth.api_keys import add_api_key
from ropeway.router.monitoring.gateway_info import write_gateway_info
from ropeway.telemetry.metrics import Page

ADAPTERS = {"digests": {"sql": "1", "chat": "2", "law": "3", "idle": "4"}}


def scraped(rig):
    """Return each gauge's one sample, from a page that has passed between processes."""
    own = Page(of_this_process=False)
    write_gateway_info(own, rig.dispatcher, model="m")
    merged = Page(of_this_process=False)
    merged.add(own.families())
    families = text_string_to_metric_families(merged.render().decode())
    return {each.name: each.samples[0] for each in families if each.type == "gauge" and len(each.samples) == 1}


def test_the_info_metrics_cover_the_ready_workers_and_the_adapters_that_are_awaited():
    rig = Rig()
    sizes = {"block_tokens": 16, "kv_cache_tokens": 1600, "max_loras": 2, "adapters": ADAPTERS}
    workers = [rig.worker(resident={"digests": [digest]}, **sizes) for digest in "124"]
    workers[2].drain()
    for _ in range(4):
        rig.call()
    rig.call(adapter=("law", "3"))
    rig.call(adapter=("sql", "1"))

    samples = scraped(rig)

    assert samples["vllm:cache_config_info"].labels == {"block_size": "16", "num_gpu_blocks": "200", "model": "m"}
    adapters = samples["vllm:lora_requests_info"]
    names = {"running_lora_adapters": "chat,sql", "waiting_lora_adapters": "law"}
    assert adapters.labels == {"max_lora": "4", "model": "m", **names}
    assert adapters.value == pytest.approx(time.time(), abs=600)


def test_no_block_size_is_given_until_a_worker_has_told_it():
    assert list(scraped(Rig())) == ["vllm:lora_requests_info"]


def test_a_page_that_anyone_may_read_names_no_adapter(router, fake_worker, tmp_path):
    add_api_key(tmp_path / "keys.toml", "search")

    metrics = router(fake_worker(), flags=["--api-keys", tmp_path / "keys.toml"]).metrics()

    assert "vllm:cache_config_info" in metrics
    assert "vllm:lora_requests_info" not in metrics
