"""Finds the model and the adapter that a request names, among those that its tenant may use.

A name is looked up as a model's, then as MODEL:ADAPTER, and then as an adapter's that only one model has. To a tenant,
a model that it may not use is the same as one that does not exist.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ropeway.router.api.held_bytes import Holding
from ropeway.router.api.inference import Inference
from ropeway.router.api.intake import Intake
from ropeway.router.errors import InvalidRequest, Unavailable, UnknownModel, names_to_ask_for
from ropeway.router.scheduling.quotas import Quotas
from ropeway.telemetry.logs import add_log_fields


class Target(NamedTuple):
    """What answers a request."""

    inference: Inference
    adapter: str = ""  # Empty for the base model.


class Catalog:
    def __init__(self, models: Sequence[Inference], quotas: Quotas) -> None:
        self._models = models
        self._quotas = quotas
        self.only = models[0] if len(models) == 1 else None
        self.reads_images = any(model.reads_images for model in models)  # If so, requests may be larger.
        # A request is read here, since only its body tells which of several models it is for.
        self.intake = self.only.intake if self.only else Intake(quotas)

    def models_of(self, tenant: str) -> Sequence[Inference]:
        limits = self._quotas.tenants.limits_of(tenant)
        if limits.models is None:
            return self._models
        return [each for each in self._models if not limits.models.isdisjoint(each.names)]

    def route(self, name: str, holding: Holding) -> Target:
        """Find a request's target. From then on its memory counts against that model, and its task's log names it."""
        target = self.find(name, holding.tenant)
        if not self.only:
            add_log_fields(model=target.inference.name)
            holding.move_to(target.inference.intake.held)
        return target

    def find(self, name: str, tenant: str) -> Target:
        models = self.models_of(tenant)
        for model in models:
            if name in model.names or (self.only and (not name or model.takes_any_name)):
                return Target(model)
        if not name and models:
            message = f"is required, since this server has several models; {names_to_ask_for(*_served(models))}"
            raise InvalidRequest(message, field="model", code="missing_required_parameter")
        for target in _qualified(name, models):
            if target.inference.offers(target.adapter, tenant):
                return target
        owners = [model for model in models if model.offers(name, tenant)]
        if len(owners) == 1:
            return Target(owners[0], name)
        if owners:
            choices = " or ".join(f"{model.name}:{name}" for model in owners)
            raise InvalidRequest(f"names an adapter that several models have; ask for {choices}", field="model")
        possible = models if self.only else [target.inference for target in _qualified(name, models)]
        if not all(model.has_workers for model in possible):  # Only a worker can say whether it is an adapter's name.
            raise Unavailable("no worker is ready")
        raise UnknownModel(name, *_served(models))

    def name_of(self, target: Target, tenant: str) -> str:
        """Return the shortest name by which a tenant can ask for an adapter."""
        try:
            is_enough = self.find(target.adapter, tenant) == target
        except InvalidRequest:
            is_enough = False
        return target.adapter if is_enough else f"{target.inference.name}:{target.adapter}"


def _qualified(name: str, models: Sequence[Inference]) -> Iterator[Target]:
    """Yield each way to read a name as MODEL:ADAPTER. Either part may have colons of its own."""
    for model in models:
        for prefix in (f"{each}:" for each in model.names):
            if name.startswith(prefix):
                yield Target(model, name.removeprefix(prefix))


def _served(models: Sequence[Inference]) -> tuple[list[str], bool]:
    """Return all the models' names, and whether any has adapters."""
    return [name for model in models for name in model.names], any(model.serves_adapters for model in models)
