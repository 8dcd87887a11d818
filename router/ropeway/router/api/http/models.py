"""The names by which the model and its adapters may be asked for, and what /v1/models says of them."""

import time
from copy import copy
from typing import Any

from ropeway.protos import inference_pb2 as api
from ropeway.router.api.http.failures import Refusal
from ropeway.router.errors import Unavailable


def adapter_named(name: str, info: api.GetModelInfoResponse) -> str:
    """Return the adapter that `model` asks for, or "" for the base model. Refuse a request for another model.

    Without `--served-model-name` and without adapters, every name is the base model's.
    """
    if any(adapter.name == name for adapter in info.adapters):
        return name
    served = info.served_model_names or [info.model]
    if not name or name in served or not (info.served_model_names or info.serves_adapters):
        return ""
    if not info.ready_workers:  # Only a worker can say whether it is an adapter's name.
        raise Unavailable("no worker is ready")
    others = ", and the adapters that /v1/models lists" if info.serves_adapters else ""
    message = f'model is "{name[:60]}", which is not served; the names are {", ".join(served)}{others}'
    raise Refusal(message, "model", "model_not_found", status=404)


def as_answered_by(adapter: str, info: api.GetModelInfoResponse) -> api.GetModelInfoResponse:
    """Return the model's description with the name and fingerprint of the adapter, if there is one."""
    for each in info.adapters:
        if each.name == adapter:
            info = copy(info)
            info.model, info.fingerprint = each.name, each.fingerprint
    return info


class ModelList:
    def __init__(self) -> None:
        self._created = int(time.time())

    def all(self, info: api.GetModelInfoResponse) -> dict[str, Any]:
        names = dict.fromkeys(info.served_model_names or [info.model])
        bases = [self._entry(name, info) for name in names]
        adapters = [self._entry(adapter.name, info) | {"parent": info.model} for adapter in info.adapters]
        return {"object": "list", "data": bases + adapters}

    def one(self, name: str, info: api.GetModelInfoResponse) -> dict[str, Any]:
        if adapter_named(name, info):
            return self._entry(name, info) | {"parent": info.model}
        return self._entry(name if info.served_model_names else info.model, info)

    def _entry(self, name: str, info: api.GetModelInfoResponse) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "ropeway",
            "max_model_len": info.max_context_tokens,
        }
