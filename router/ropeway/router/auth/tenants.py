"""The weight and the limits of each tenant. A limit of None is no limit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ropeway.fairness.queue import HIGH


@dataclass(frozen=True)
class TenantLimits:
    weight: float = 1.0
    max_priority: int = HIGH
    max_concurrency: int | None = None
    tokens_per_second: float | None = None
    burst_seconds: float = 10.0
    max_queued_requests: int | None = None
    max_queued_tokens: int | None = None
    cache_group: str = ""
    # The names that it may use. An adapter's may be MODEL:ADAPTER, which allows it on that model alone.
    models: frozenset[str] | None = None
    adapters: frozenset[str] | None = None

    def may_use(self, adapter: str, model_names: Collection[str] = ()) -> bool:
        if self.adapters is None or adapter in self.adapters:
            return True
        return any(f"{name}:{adapter}" in self.adapters for name in model_names)

    @property
    def has_quotas(self) -> bool:
        quotas = self.max_concurrency, self.tokens_per_second, self.max_queued_requests, self.max_queued_tokens
        return quotas != (None,) * 4


@dataclass(frozen=True)
class Tenants:
    named: Mapping[str, TenantLimits] = field(default_factory=dict)
    others: TenantLimits = field(default_factory=TenantLimits)  # Each unnamed tenant has these limits to itself.

    def limits_of(self, tenant: str) -> TenantLimits:
        return self.named.get(tenant, self.others)

    @property
    def hides_models(self) -> bool:
        return any(limits.models is not None for limits in (self.others, *self.named.values()))
