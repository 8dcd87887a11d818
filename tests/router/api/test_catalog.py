"""Which model and adapter a name means, as workers come and go."""

import asyncio

import pytest
from fake_dispatch import Rig

from ropeway.router.api.adapter_texts import AdapterTexts
from ropeway.router.api.catalog import Catalog
from ropeway.router.api.http.models import ModelList
from ropeway.router.api.inference import Inference
from ropeway.router.auth.tenants import TenantLimits, Tenants
from ropeway.router.errors import RequestError
from ropeway.router.scheduling.quotas import Quotas
from ropeway.router.settings import RouterSettings
from ropeway.router.text.model_folder import read_model_folder

TENANTS = {
    "only-b": TenantLimits(models=frozenset({"b:8b"})),
    "sql-of-a": TenantLimits(adapters=frozenset({"a2:sql"})),
    "nothing": TenantLimits(models=frozenset()),
}


def adapters(*names):
    return {"digests": {name: name for name in names}}


class Served:
    """Models in front of scripted workers. Each is given as its names."""

    def __init__(self, folder, *models):
        quotas = Quotas(Tenants(TENANTS))
        self.rigs = [Rig(quotas=quotas) for _ in models]
        model, settings = read_model_folder(folder), RouterSettings()
        self.texts = [AdapterTexts(folder, model, settings, rig.dispatcher.fleet) for rig in self.rigs]
        parts = zip(models, self.texts, self.rigs, strict=True)
        self.catalog = Catalog([Inference(n, t, settings, rig.dispatcher, None) for n, t, rig in parts], quotas)

    def find(self, name, tenant="all"):
        try:
            target = self.catalog.find(name, tenant)
        except RequestError as error:
            return f"{type(error).__name__}: {error}"
        return target.inference.name, target.adapter

    def listed(self, tenant="all"):
        return [(each["id"], each.get("parent")) for each in ModelList(self.catalog).all(tenant)["data"]]


@pytest.fixture
def two(text_only):
    served = Served(text_only, ("a", "a2"), ("b:8b",))
    served.rigs[0].worker(adapters=adapters("sql", "law", "b:8b"))
    served.rigs[1].worker(adapters=adapters("sql", "a"))
    return served


def test_an_adapter_goes_by_its_own_name_unless_that_could_mean_something_else(two):
    assert [two.find(name) for name in ("a2", "b:8b", "law", "a2:law", "a:sql", "b:8b:sql", "a:b:8b", "b:8b:a")] == [
        *(("a", ""), ("b:8b", ""), ("a", "law"), ("a", "law")),
        *(("a", "sql"), ("b:8b", "sql"), ("a", "b:8b"), ("b:8b", "a")),
    ]
    assert two.find("sql").endswith("several models have; ask for a:sql or b:8b:sql")
    assert two.find("b:8b:law").startswith("UnknownModel")
    assert two.listed() == [
        *(("a", None), ("a2", None), ("b:8b", None)),
        *(("a:b:8b", "a"), ("law", "a"), ("a:sql", "a"), ("b:8b:a", "b:8b"), ("b:8b:sql", "b:8b")),
    ]


def test_a_tenant_is_answered_as_if_what_it_may_not_use_did_not_exist(two):
    assert two.listed("only-b") == [("b:8b", None), ("a", "b:8b"), ("sql", "b:8b")]
    for hidden in ("a2", "law", "a:sql"):
        assert two.find(hidden, "only-b") == two.find("none", "only-b").replace("none", hidden)
    assert two.find("sql", "sql-of-a") == ("a", "sql")
    assert two.find("b:8b:sql", "sql-of-a").startswith("UnknownModel")
    assert two.find("", "nothing").endswith("this tenant may use no model")
    assert two.listed("nothing") == []


def test_an_outage_does_not_hand_an_adapters_name_to_another_model(two):
    async def lose_the_first_model():
        following = asyncio.create_task(two.texts[0].follow())
        await asyncio.sleep(0)
        two.rigs[0].links[0].drop()
        await asyncio.sleep(0.01)
        following.cancel()

    asyncio.run(lose_the_first_model())

    assert "several models have" in two.find("sql")
    assert two.find("law") == ("a", "law"), "so that its caller is told to retry"
    assert two.find("a:new") == "Unavailable: no worker is ready"
    assert two.find("new").startswith("UnknownModel")


def test_a_lone_model_answers_to_any_name_but_never_again_once_it_has_had_adapters(text_only):
    one = Served(text_only, ("base",))
    [rig] = one.rigs
    assert one.find("sql") == ("base", "")
    assert one.find("sql", "nothing").startswith("UnknownModel")
    worker = rig.worker(adapters=adapters("sql"))
    assert one.find("sql") == one.find("base:sql") == ("base", "sql")

    worker.report(adapters={})
    worker.drop()
    assert one.find("sql") == "Unavailable: no worker is ready"
    rig.worker()

    assert one.find("base") == one.find("") == ("base", "")
    assert one.find("sql").startswith("UnknownModel")
