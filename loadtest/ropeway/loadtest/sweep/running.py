"""Load tests of servers that stay up between them, in which none finds an earlier one's prompts in a prefix cache."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

import uvloop

from ropeway.loadtest.comparison import DESCRIBE_TIMEOUT_SECONDS, run_loadtest
from ropeway.loadtest.document import Document
from ropeway.loadtest.load import run_round
from ropeway.loadtest.prompts import Prompts
from ropeway.loadtest.settings import Settings
from ropeway.loadtest.target import Target
from ropeway.loadtest.workload import Row, Workload

_PROBE_TOKENS = 256


class RunningTargets:
    """Repeats the prompts as a new tenant where that hides them from the cache, and otherwise draws new ones."""

    def __init__(self, targets: Sequence[Target], settings: Settings) -> None:
        self._targets, self._runs = targets, 0
        self.obstacle = _obstacle(targets, settings)  # Why the prompts cannot be repeated.

    def run(self, settings: Settings, on_done: Callable[[], None]) -> Document:
        self._runs += 1
        if self.obstacle:
            return run_loadtest(self._targets, replace(settings, seed=(settings.seed + self._runs) % 2**32), on_done)
        as_stranger = replace(settings, recipe=replace(settings.recipe, tenant_mix={_new_tenant(): 1.0}))
        return _without_tenants(run_loadtest(self._targets, as_stranger, on_done))


def _obstacle(targets: Sequence[Target], settings: Settings) -> str | None:
    workload = settings.workload
    if any(row.tenant for row in workload.rows):
        return "the workload names its own tenants"
    for target in targets:
        # llama.cpp is told to use its cache only for a workload that shares prefixes. Others need not report a hit.
        if target.protocol == "openai" or (target.protocol == "llama.cpp" and workload.shares_prefixes):
            return f"{target.name} may have one prefix cache for all callers"
        if target.protocol == "ropeway" and not uvloop.run(_keeps_tenants_apart(target, settings)):
            return f"{target.name} did not show that it keeps each tenant's prefix cache apart"
    return None


async def _keeps_tenants_apart(target: Target, settings: Settings) -> bool:
    """A tenants file can put every tenant in one cache group."""
    length = min(_PROBE_TOKENS, max(row.prompt_tokens for row in settings.workload.rows))
    prompts = Prompts(settings.token_ids, secrets.randbits(32))
    async with target.connect() as driver:
        for _ in range(2):
            probe = Workload(None, (Row(length, 1, tenant=_new_tenant()),))
            probed = await run_round(driver, probe, prompts, 1, DESCRIBE_TIMEOUT_SECONDS, requests=settings.requests)
            [record] = probed.records
            if record.failed or record.cached_tokens:
                return False
    return True


def _new_tenant() -> str:
    return f"sweep-{secrets.token_hex(6)}"


def _without_tenants(document: Document) -> Document:
    """The made-up tenant is no part of the workload, and must not show as a setting in which the runs differ."""
    document["settings"]["recipe"]["tenant_mix"] = {}
    for target in document["targets"]:
        target["tenants"] = {}
        for each in target["rounds"]:
            for request in each["requests"]:
                request["tenant"] = None
    return document
