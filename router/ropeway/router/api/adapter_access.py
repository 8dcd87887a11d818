"""Says which adapters a tenant may use, and with which versions and texts a request may run."""

from ropeway.router.api.adapter_texts import AdapterTexts
from ropeway.router.errors import Unavailable, UnknownAdapter
from ropeway.router.requests.model_text import ModelText
from ropeway.router.scheduling.quotas import Quotas
from ropeway.router.scheduling.restricted_jobs import text_changed
from ropeway.router.workers.fleet import Fleet


class AdapterAccess:
    """A version is known by its digest. The base model's name and digest are both ""."""

    def __init__(self, fleet: Fleet, texts: AdapterTexts, quotas: Quotas) -> None:
        self._fleet = fleet
        self._texts = texts
        self._quotas = quotas

    def named(self, name: str) -> str:
        return "" if name in self._fleet.model_names else name

    def may_use(self, adapter: str, tenant: str) -> bool:
        return self._quotas.tenants.limits_of(tenant).may_use(adapter, self._fleet.model_names)

    def served_to(self, tenant: str) -> dict[str, str]:
        """Return the best version of each adapter that the tenant can use."""
        return {
            name: versions[0]
            for name in self._fleet.adapters
            if (versions := self._versions_of(name, tenant)) and not self._texts.refusal(versions[0])
        }

    def digests(self, adapter: str, tenant: str) -> list[str]:
        """Return the versions that a request may run with, best first."""
        versions = self._versions_of(adapter, tenant) if adapter else [""]
        if versions:
            return versions
        if not self._fleet.welcomes():  # The name may well exist.
            raise Unavailable("no worker is ready")
        raise UnknownAdapter(f'the adapter "{adapter[:60]}" is not served; GetModelInfo lists those that are')

    def text_if_read(self, adapter: str, preferred: str, tenant: str) -> ModelText | None:
        digests = self.digests(adapter, tenant)
        digest = preferred if preferred in digests else digests[0]
        if refusal := self._texts.refusal(digest):
            raise UnknownAdapter(f'the adapter "{adapter}" is not served: {refusal}')
        return self._texts.of(digest)

    def version_with(self, text: ModelText, adapter: str, tenant: str) -> str:
        for digest in self.digests(adapter, tenant):
            if self._texts.of(digest) is text:
                return digest
        raise text_changed(adapter)

    def _versions_of(self, adapter: str, tenant: str) -> list[str]:
        return self._fleet.adapters.get(adapter, []) if self.may_use(adapter, tenant) else []
