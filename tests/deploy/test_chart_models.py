"""What the chart renders for several models."""

import json
import re
import subprocess

import pytest
import yaml
from chart import DEPLOY, SECRETS, Refused, pod_of, render
from programs import program

from ropeway.cli.flags.models import models_of
from ropeway.cli.main import main

ON = {"enabled": True}
FIRST = {
    "model": "example/chat-1.5",
    "revision": "v1",
    "secrets": SECRETS,
    "flags": {"max-context-tokens": 1_000_000},
    "router": {"flags": {"allow-origin": "https://a.example", "tool-format": "hermes", "queue-timeout": 0.5}},
    "worker": {"flags": {"exact": True, "quantize": "int8", "draft-model": "example/draft"}, "replicas": 3},
    "lora": ON | {"adapters": {"a": "example/a"}},
    "kvCache": {"disk": ON},
    "autoscaling": ON,
    "monitoring": {"serviceMonitor": ON},
}
SQL = {
    "model": "example/sql",
    "router": {"flags": {"max-context-tokens": 512, "separate-reasoning": False}},
    "worker": {"flags": {"exact": False, "quantize": ""}, "resources": {"limits": {"memory": "64Gi"}}},
    "autoscaling": {"maxReplicas": 3},
    "disruptionBudget": {"maxUnavailable": "50%"},
    "networkPolicy": {"scrapers": []},
}
WORKERS = ["worker", "worker-sql"]


@pytest.fixture(scope="module")
def both():
    return render(**FIRST, models={"sql": SQL})


def routers_models(objects, folder):
    """Each model's flags, as `ropeway router` reads them from the pod's arguments and file."""
    pod = pod_of(objects, "router")
    _, *arguments = pod["spec"]["containers"][0]["args"]
    (folder / "file").write_text(pod["metadata"].get("annotations", {}).get("ropeway/models", ""))
    arguments = [re.sub("=/etc/ropeway/.*", f"={folder}/file", each) for each in arguments]
    with main.commands["router"].make_context("router", arguments) as context:
        return {model.names[0]: model.values | {"model": model.model} for model in models_of(context)}


def test_routers_get_each_models_own_flags_and_workers(both, tmp_path):
    models = routers_models(both, tmp_path)

    def of_each(flag):
        return [each[flag] for each in models.values()]

    assert list(models) == ["example/chat-1.5", "sql"]
    assert of_each("model") == ["example/chat-1.5", "example/sql"]
    assert of_each("worker_address") == [(f"ropeway-{each}.llm.svc.cluster.local.:50061",) for each in WORKERS]
    assert of_each("revision") == ["v1", None]
    assert of_each("tool_format") == ["hermes", None]
    assert of_each("max_context_tokens") == [1_000_000, 512]
    assert of_each("queue_timeout") == [0.5, 0.5]
    assert of_each("allow_origin") == [("https://a.example",)] * 2


def test_a_model_takes_the_top_levels_values_except_those_that_describe_another(both):
    [worker] = pod_of(both, "worker-sql")["spec"]["containers"]
    flags = " ".join(worker["args"])

    assert worker["args"][:2] == ["worker", "example/sql"]
    assert worker["args"][-2:] == ["--no-exact", "--max-context-tokens=512"]
    assert re.findall("revision|lora|draft|quantize", flags) == []
    assert "--kv-disk=/kv/ropeway-worker-sql " in flags
    assert worker["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/gpu": 1}
    assert worker["resources"]["requests"] == {"cpu": 4, "memory": "24Gi"}
    assert both["HorizontalPodAutoscaler", "ropeway-worker-sql"]["spec"]["maxReplicas"] == 3
    assert both["PodDisruptionBudget", "ropeway-worker-sql"]["spec"]["maxUnavailable"] == "50%"
    assert [rule["ports"] for rule in both["NetworkPolicy", "ropeway-worker-sql"]["spec"]["ingress"]] == [
        [{"port": "link"}]
    ]


def test_another_model_changes_only_the_routers_and_how_they_are_scraped(both):
    one = render(**FIRST)

    assert {key for key in one if one[key] != both[key]} == {
        ("Deployment", "ropeway-router"),
        ("ServiceMonitor", "ropeway-router"),
    }
    assert render("--set=models.sql.model=", **FIRST, models={"sql": SQL}) == one


def test_a_lone_entry_keeps_its_workers_and_its_name(both, tmp_path):
    alone = render(**FIRST | {"model": ""}, models={"sql": SQL})

    assert [name for kind, name in alone if kind == "Deployment"] == ["ropeway-router", "ropeway-worker-sql"]
    assert alone["Deployment", "ropeway-worker-sql"] == both["Deployment", "ropeway-worker-sql"]
    assert list(routers_models(alone, tmp_path)) == ["sql"]
    # A router with one model does not label its series with it.
    assert relabelled({}, alone["ServiceMonitor", "ropeway-router"]) == {"fleet": "ropeway-worker-sql", "model": "sql"}


@pytest.mark.parametrize("component", WORKERS)
def test_no_selector_finds_another_models_workers(both, component):
    def found(selector, things):
        return [name for name, thing in things.items() if selector.items() <= thing["metadata"]["labels"].items()]

    pods = {each: pod_of(both, each) for each in ["router", *WORKERS]}
    services = {name: thing for (kind, name), thing in both.items() if kind == "Service"}
    specs = {kind: thing["spec"] for (kind, name), thing in both.items() if name == f"ropeway-{component}"}

    assert found(specs["Deployment"]["selector"]["matchLabels"], pods) == [component]
    assert found(specs["Service"]["selector"], pods) == [component]
    assert found(specs["PodDisruptionBudget"]["selector"]["matchLabels"], pods) == [component]
    assert found(specs["NetworkPolicy"]["podSelector"]["matchLabels"], pods) == [component]
    assert found(specs["ServiceMonitor"]["selector"]["matchLabels"], services) == [f"ropeway-{component}"]
    assert specs["HorizontalPodAutoscaler"]["scaleTargetRef"]["name"] == f"ropeway-{component}"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": ""}, "no model to serve"),
        ({"models": {"SQL": SQL}}, "does not match pattern"),
        ({"models": {"sql": {"worker": {}}}}, "missing property 'model'"),
        ({"models": {"sql": SQL | {"secrets": {}}}}, "'secrets' not allowed"),
        ({"models": {"s" * 49: SQL}}, "use a shorter key"),
        ({"models": {"sql": SQL | {"model": "/cache/sql", "revision": "v1"}}}, "models.sql: revision is for a model"),
        ({"models": {"sql": SQL | {"router": {"flags": {"log-level": "debug"}}}}}, "is for all models"),
        ({"models": {"sql": SQL | {"worker": {"flags": {"device": "cpu"}}}}}, "use worker.device"),
        ({"models": {"sql": SQL}, "router": {"flags": {"served-model-name": "sql"}}}, "has the name sql too"),
    ],
)
def test_mistaken_models_are_refused(values, message):
    with pytest.raises(Refused, match=message):
        render(secrets=SECRETS, **values)


def relabelled(labels, monitor):
    """The labels of a series once Prometheus has applied the ServiceMonitor's rules, which all replace."""
    [endpoint] = monitor["spec"]["endpoints"]
    labels = dict(labels)
    for rule in endpoint["relabelings"] + endpoint["metricRelabelings"]:
        if re.fullmatch(
            rule.get("regex", ".*"), ";".join(labels.get(name, "") for name in rule.get("sourceLabels", ()))
        ):
            labels[rule["targetLabel"]] = rule["replacement"]
    return labels


def matchers(labels):
    return ",".join(f'{label}="{value}"' for label, value in labels.items())


def test_the_adapters_rules_give_each_autoscaler_sums_over_its_own_model_and_release(both, tmp_path):
    rules = yaml.safe_load((DEPLOY / "helm/prometheus-adapter.yaml").read_text())["rules"]["external"]
    queries = {
        rule.get("name", {}).get("as", rule["seriesQuery"].split("{")[0]): rule["metricsQuery"] for rule in rules
    }
    releases = {"ropeway": both, "ropeway-sql": render(**FIRST, release="ropeway-sql", models={"sql": SQL})}
    series = []
    cases = []
    for component, model, count in zip(WORKERS, ["example/chat-1.5", "sql"], [2, 3], strict=True):
        worker = {"requests_waiting": 1, "kv_cache_usage_ratio": 0.25, "requests_running": 48, "max_sequences": 64}
        pods = [("router", {"model": model}, {"requests_waiting": 10}), (component, {}, worker)] * count
        for release, objects in releases.items():
            for role, labels, gauges in pods:
                labels = relabelled(labels | {"pod": len(series)}, objects["ServiceMonitor", f"{release}-{role}"])
                assert labels["model"] == model
                for name, value in gauges.items():
                    series.append({"series": f"ropeway_{name}{{{matchers(labels)}}}", "values": str(value)})
        of_a_pair = {
            "ropeway_requests_waiting": 11,
            "ropeway_kv_cache_usage_ratio": 0.25,
            "ropeway_seat_usage_ratio": 0.75,
        }
        for each in both["HorizontalPodAutoscaler", f"ropeway-{component}"]["spec"]["metrics"]:
            metric = each["external"]["metric"]
            query = queries[metric["name"]].replace("<<.LabelMatchers>>", matchers(metric["selector"]["matchLabels"]))
            cases.append({"expr": query, "exp_samples": [{"value": count * of_a_pair.pop(metric["name"])}]})
        assert not of_a_pair
    test = {"interval": "1m", "input_series": series, "promql_expr_test": cases}
    (tmp_path / "test.yaml").write_text(json.dumps({"tests": [test]}))

    subprocess.run([program("promtool"), "test", "rules", tmp_path / "test.yaml"], check=True)
