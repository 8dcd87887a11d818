"""What /v1/models says of the models and their adapters."""

import time
from typing import Any

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.catalog import Catalog, Target
from ropeway.router.errors import Unavailable, UnknownAdapter


class ModelList:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._created = int(time.time())

    def all(self, tenant: str) -> dict[str, Any]:
        bases, adapters = [], []
        for model in self._catalog.models_of(tenant):
            info = model.info(tenant)
            bases += [self._entry(name, info) for name in dict.fromkeys(model.names)]
            names = [self._catalog.name_of(Target(model, adapter.name), tenant) for adapter in info.adapters]
            adapters += [self._entry(name, info) | {"parent": model.name} for name in names]
        return {"object": "list", "data": bases + adapters}

    def one(self, name: str, tenant: str) -> dict[str, Any]:
        model, adapter = self._catalog.find(name, tenant)
        info = model.info(tenant)
        if not adapter:
            return self._entry(name if name in model.names else model.name, info)
        if not model.has_workers:
            raise Unavailable("no worker is ready")
        if all(each.name != adapter for each in info.adapters):
            raise UnknownAdapter(f'the adapter "{adapter}" is not served; GetStatus says why')
        return self._entry(name, info) | {"parent": model.name}

    def _entry(self, name: str, info: api.GetModelInfoResponse) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "ropeway",
            "max_model_len": info.max_context_tokens,
        }
