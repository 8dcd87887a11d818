"""Writes the two metrics from whose labels an inference gateway learns of a fleet's cache and adapters.

They have vLLM's names, which gateways read by default. A gateway sees a router as one server, so they cover its fleet.
"""

import time

from ropeway.router.scheduling.dispatcher import Dispatcher
from ropeway.telemetry.metrics import Page

ADAPTERS_LABEL = "running_lora_adapters"
_CACHE = "The size of a block in tokens, and the blocks on all ready workers' devices."
_ADAPTERS = "The time, labelled with the adapters on ready workers' devices, and others that requests wait for."


def write_gateway_info(page: Page, dispatcher: Dispatcher, **labels: str) -> None:
    workers = dispatcher.fleet.ready()
    if block_tokens := max((each.welcome.block_tokens for each in workers), default=0):
        blocks = sum(each.welcome.kv_cache_tokens for each in workers) // block_tokens
        sizes = {"block_size": str(block_tokens), "num_gpu_blocks": str(blocks)}
        page.foreign_gauge("vllm:cache_config_info", _CACHE, 1, **sizes, **labels)

    resident = {name for each in workers for name, digest in each.adapters.items() if digest in each.resident_adapters}
    awaited = dispatcher.awaited_adapters() if dispatcher.fleet.serves_adapters else set()
    adapters = {
        "max_lora": str(sum(each.welcome.max_loras for each in workers)),
        ADAPTERS_LABEL: ",".join(sorted(resident)),  # No adapter's name has a comma.
        "waiting_lora_adapters": ",".join(sorted(awaited - resident)),
    }
    page.foreign_gauge("vllm:lora_requests_info", _ADAPTERS, time.time(), **adapters, **labels)
