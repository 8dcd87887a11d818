"""The chart, as helm renders it and as a real Kubernetes API server judges it."""

import json
import tomllib

import click
import pytest
import yaml
from api_server import api_server
from chart import CHART, SECRETS, Refused, helm, pod_of, render
from servers import eventually

from ropeway.cli.main import main

ROLES = ["router", "worker"]
ON = {"enabled": True}
GPU = "nvidia.com/gpu"
TWO_RANKS = {"tensorParallelSize": 2}
LIMITED = {"resources": {"limits": {"memory": "2100M"}}}
ADAPTERS = {"sql-v1.2": "example/sql-lora", "Support": '/cache/"naïve" <a\\b> {{ 100% }}'}
EVERYTHING = {
    "image": {"repository": "registry.example/ropeway", "tag": "1", "pullSecrets": ["registry"]},
    "secrets": SECRETS,
    "tenants": '[tenants."{{ naïve }}"]\nweight = 3\n',
    "lora": {"enabled": True, "adapters": ADAPTERS},
    "flags": {"log-level": "debug", "stall-timeout": 90},
    "env": [{"name": "OTEL_SERVICE_NAME", "value": "both"}],
    "router": {
        "drainDelaySeconds": 100,
        "flags": {"max-queued-tokens": 16_000_000, "stall-timeout": 0.5},
        "service": {"type": "LoadBalancer", "port": 443, "httpPort": 8443, "annotations": {"a": "b"}},
        "podAnnotations": {"a": "b"},
    },
    "worker": {
        "tensorParallelSize": 4,
        "flags": {"exact": True, "prefix-cache": False},
        "env": [{"name": "OTEL_SERVICE_NAME", "value": "worker"}],
        "podLabels": {"a": "b"},
        "nodeSelector": {"a": "b"},
        "tolerations": [{"key": "a", "operator": "Exists"}],
    },
    "cache": {"shared": True, "storageClass": "nfs"},
    "kvCache": {"hostGiB": 8, "disk": ON | {"storageClass": "nfs"}},
    "autoscaling": ON,
    "monitoring": {"labels": {"release": "a"}, "serviceMonitor": ON, "prometheusRule": ON, "dashboard": ON},
}


@pytest.fixture(scope="module")
def everything():
    return render(**EVERYTHING)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """Its namespace llm is restricted. It knows the Prometheus Operator's kinds, but not their fields."""
    with api_server(tmp_path_factory.mktemp("kubernetes")) as api:
        namespace = {"name": "llm", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        assert not api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": namespace})
        assert not api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}, "llm")
        for kind in ("ServiceMonitor", "PrometheusRule"):
            plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
            version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
            spec = {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
            definition = {"metadata": {"name": f"{plural}.{spec['group']}"}, "spec": spec | {"versions": [version]}}
            assert not api.create(
                {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"} | definition
            )
            eventually(lambda plural=plural: api.request("GET", f"/apis/monitoring.coreos.com/v1/{plural}")[0] == 200)
        yield api


def as_pod(template):
    """Pod Security refuses pods only. A Deployment that breaks it is accepted, and then has none."""
    metadata = template["metadata"] | {"name": "pod"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": json.loads(json.dumps(template["spec"]))}


@pytest.mark.parametrize("models", [{}, {"sql": {"model": "example/sql", "lora": ON}}], ids=["one model", "two"])
def test_a_restricted_namespace_accepts_every_object_and_pod_for_gpus(api, models):
    everything = render(**EVERYTHING, models=models)
    things = [*everything.values(), *(as_pod(pod_of(everything, role)) for role in ROLES)]

    assert [reason for thing in things if (reason := api.create(thing, "llm", dry_run=True))] == []
    assert len({thing["kind"] for thing in things}) == 10
    assert pod_of(everything, "worker")["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 4


def test_helm_installs_for_cpus_and_the_pods_are_accepted(api):
    options = f"--kubeconfig={api.kubeconfig}", "--namespace=llm", f"--values={CHART}/values-cpu.yaml"
    values = {"insecure": True, "router": {"service": {"httpPort": 80}}}

    notes = helm("install", "small", CHART, *options, values=values)

    assert notes.count("Warning:") == 2
    for role in ROLES:
        _, text = api.request("GET", f"/apis/apps/v1/namespaces/llm/deployments/ropeway-small-{role}")
        assert api.create(as_pod(json.loads(text)["spec"]["template"]), "llm", dry_run=True) is None
        assert "nvidia" not in text
        assert '"--insecure"' in text


@pytest.mark.parametrize(
    ("planted", "reason"),
    [({"securityContext": {"runAsUser": 0}}, "restricted:latest"), ({"livelinessProbe": {}}, "unknown field")],
)
def test_a_planted_mistake_is_refused(api, everything, planted, reason):
    pod = as_pod(pod_of(everything, "worker"))
    pod["spec"]["containers"][0] |= planted

    assert reason in api.create(pod, "llm", dry_run=True)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"secrets": SECRETS | {"tls": "", "clientCA": ""}}, "clients need TLS and authentication"),
        ({"secrets": SECRETS | {"apiKeys": "", "clientCA": ""}}, "clients need TLS and authentication"),
        ({"secrets": SECRETS | {"curve": ""}}, "workers need CURVE"),
        ({"secrets": {"clientCA": "clients"}, "insecure": True}, "needs secrets.tls"),
        ({"secrets": SECRETS, "image": {}}, "set image.repository"),
        ({"secrets": SECRETS, "worker": {"flags": {"drain-timeout": 900}}}, "drainTimeoutSeconds"),
        ({"secrets": SECRETS, "flags": {"kv-dtype": "fp8"}}, "worker.flags"),
        ({"secrets": SECRETS, "image": {"repository": "example.test/ropeway:1.0"}}, "image.tag"),
        ({"secrets": SECRETS, "worker": {"replica": 3}}, "'replica' not allowed"),
        ({"secrets": SECRETS, "worker": {"flags": {"revision": "v1"}}}, "use revision"),
        ({"secrets": SECRETS, "model": "/cache/model", "revision": "v1"}, "model is a folder"),
        ({"secrets": SECRETS, "worker": {"flags": {"tensor-parallel-size": 2}}}, "use worker.tensorParallelSize"),
        ({"secrets": SECRETS, "env": [{"name": "ROPEWAY_TENSOR_PARALLEL_SIZE"}]}, "use worker.tensorParallelSize"),
        ({"secrets": SECRETS, "worker": TWO_RANKS | {"resources": {"limits": {GPU: 1}}}}, "is 2, but .*limits has 1"),
        ({"secrets": SECRETS, "worker": TWO_RANKS | {"resources": {"requests": {GPU: "4"}}}}, "requests has 4"),
        ({"secrets": SECRETS, "worker": {"flags": {"lora-file": "a.toml"}}}, "use lora.adapters"),
        ({"secrets": SECRETS, "lora": {"adapters": ADAPTERS}}, "needs lora.enabled"),
        ({"insecure": "false"}, "want boolean"),
        ({"secrets": SECRETS, "worker": {"flags": {"kv-disk": "/tmp"}}}, "use kvCache.disk"),
        (
            {"secrets": SECRETS, "kvCache": {"hostGiB": 24}},
            "hostGiB is 24, but .*requests.memory is 24Gi",
        ),
        ({"secrets": SECRETS, "kvCache": {"hostGiB": 2}, "worker": LIMITED}, "limits.memory is 2100M"),
        ({"secrets": SECRETS, "worker": {"maxSurge": "0%"}}, "maxSurge"),
    ],
)
def test_unsafe_or_mistaken_values_are_refused(values, message):
    with pytest.raises(Refused, match=message):
        render(**values)


def test_flags_variables_and_files_arrive_as_given(everything):
    [router], [worker] = (pod_of(everything, role)["spec"]["containers"] for role in ROLES)
    files = CHART / "files"

    assert router["args"][-3:] == ["--log-level=debug", "--max-queued-tokens=16000000", "--stall-timeout=0.5"]
    assert worker["args"][-4:] == ["--exact", "--log-level=debug", "--no-prefix-cache", "--stall-timeout=90"]
    assert "--insecure" not in router["args"] + worker["args"]
    assert [each.get("value") for each in router["env"] + worker["env"]] == [None, "both", None, "worker"]
    assert everything["ConfigMap", "ropeway-tenants"]["data"] == {"tenants.toml": EVERYTHING["tenants"]}
    assert everything["ConfigMap", "ropeway-dashboard"]["data"] == {
        "ropeway.json": (files / "dashboard.json").read_text()
    }
    assert everything["PrometheusRule", "ropeway"]["spec"] == yaml.safe_load((files / "alerts.yaml").read_text())


@pytest.mark.parametrize(
    ("values", "contexts"),
    [
        ({"flags": {"max-context-tokens": 1_000_000}}, [1_000_000, 1_000_000]),
        ({"flags": {"max-context-tokens": 64}, "router": {"flags": {"max-context-tokens": 512}}}, [512, 512]),
        ({"router": {"flags": {"max-context-tokens": 64}}, "worker": {"flags": {"max-context-tokens": 99}}}, [64, 99]),
    ],
)
def test_the_revision_and_the_context_reach_both_roles(values, contexts):
    objects = render(secrets=SECRETS, revision="1.0", **values)

    for role, context in zip(ROLES, contexts, strict=True):
        _, *arguments = pod_of(objects, role)["spec"]["containers"][0]["args"]
        command = main.commands[role]
        flags, _, _ = command.make_parser(click.Context(command)).parse_args(arguments)
        assert (flags["revision"], flags["max_context_tokens"]) == ("1.0", str(context))


def volume_at(pod, path):
    names = [mount["name"] for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == path]
    return next((volume for volume in pod["volumes"] if volume["name"] in names), None)


def worker_flags(pod):
    command = main.commands["worker"]
    return command.make_parser(click.Context(command)).parse_args(pod["containers"][0]["args"][1:])[0]


@pytest.mark.parametrize(
    ("worker", "size", "gpus"),
    [
        ({}, None, 1),
        ({"resources": {"limits": {GPU: 2}}}, None, 2),
        (TWO_RANKS | {"resources": {"limits": {GPU: "2"}}}, "2", "2"),
        (TWO_RANKS | {"device": "cpu"}, "2", None),
    ],
)
def test_ranks_get_their_flag_gpus_and_shared_memory(worker, size, gpus):
    pod = pod_of(render(secrets=SECRETS, worker=worker), "worker")["spec"]

    assert worker_flags(pod).get("tensor_parallel_size") == size
    assert pod["containers"][0]["resources"]["limits"].get(GPU) == gpus
    assert volume_at(pod, "/dev/shm") == (
        size and {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}
    )


def test_adapters_come_and_go_with_no_change_to_any_pod(everything):
    def adapters(objects):
        pod = pod_of(objects, "worker")["spec"]
        folder, _, name = worker_flags(pod)["lora_file"].rpartition("/")
        return tomllib.loads(objects["ConfigMap", volume_at(pod, folder)["configMap"]["name"]]["data"][name])

    none = render(**EVERYTHING | {"lora": ON})
    one_removed = render("--set=lora.adapters.Support=", **EVERYTHING)

    assert adapters(none) == {}
    assert adapters(everything) == ADAPTERS
    assert adapters(one_removed) == {"sql-v1.2": "example/sql-lora"}
    assert [key for key in everything if everything[key] != none[key]] == [("ConfigMap", "ropeway-lora")]


@pytest.mark.parametrize("role", ROLES)
def test_a_pod_has_time_to_drain_and_its_files_can_reload(everything, role):
    pod = pod_of(everything, role)["spec"]
    [container] = pod["containers"]
    drain = sum(int(each.split("=")[1]) for each in container["args"] if each.startswith("--drain-"))

    assert 0 < drain < pod["terminationGracePeriodSeconds"]
    assert not any("subPath" in mount for mount in container["volumeMounts"])
    assert pod["enableServiceLinks"] is False


def test_a_worker_stays_for_as_long_as_a_router_waits_for_an_answer():
    objects = render(secrets=SECRETS, router={"drainTimeoutSeconds": 5000})
    grace = pod_of(objects, "worker")["spec"]["terminationGracePeriodSeconds"]

    assert 5000 < grace < objects["Deployment", "ropeway-worker"]["spec"]["progressDeadlineSeconds"]


@pytest.mark.parametrize(
    ("values", "surge", "unavailable"),
    [
        ({}, 0, 1),
        ({"worker": {"replicas": 1}}, 1, 0),
        ({"worker": {"replicas": 1, "maxSurge": 0}}, 0, 1),
        ({"worker": {"replicas": 1}, "autoscaling": ON}, 0, 1),
        ({"autoscaling": ON | {"minReplicas": 1}}, 1, 0),
        ({"worker": {"maxSurge": "100%"}}, "100%", 0),
        ({"worker": {"device": "cpu"}}, 1, 0),
    ],
)
def test_a_rollout_needs_a_spare_gpu_only_to_replace_a_lone_worker(values, surge, unavailable):
    spec = render(secrets=SECRETS, **values)["Deployment", "ropeway-worker"]["spec"]

    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": unavailable}
    assert ("replicas" in spec) == ("autoscaling" not in values)


def test_the_tiers_get_their_flags_and_a_claim_with_room_to_spare(everything):
    pod = pod_of(everything, "worker")["spec"]
    flags = worker_flags(pod)
    claim = volume_at(pod, flags["kv_disk"].rpartition("/")[0])["persistentVolumeClaim"]["claimName"]
    spec = everything["PersistentVolumeClaim", claim]["spec"]

    assert (flags["kv_host_gib"], flags["kv_disk_gib"]) == ("8", "100")
    assert (spec["accessModes"], spec["resources"]["requests"]["storage"]) == (["ReadWriteMany"], "113Gi")
    assert volume_at(pod_of(everything, "router")["spec"], "/kv") is None
    assert "--kv-" not in json.dumps(pod_of(render(secrets=SECRETS), "worker"))


def test_every_selector_finds_its_own_role_and_port(everything):
    def found(selector, things):
        return [name for name, thing in things.items() if selector.items() <= thing["metadata"]["labels"].items()]

    pods = {role: pod_of(everything, role) for role in ROLES}
    services = {name: thing for (kind, name), thing in everything.items() if kind == "Service"}
    for name, service in services.items():
        [role] = found(service["spec"]["selector"], pods)
        ports = {port["name"]: port["containerPort"] for port in pods[role]["spec"]["containers"][0]["ports"]}
        if name == "ropeway":
            assert (role, [port["targetPort"] for port in service["spec"]["ports"]]) == ("router", ["grpc", "http"])
        else:  # Nothing translates a headless Service's ports.
            assert (name, ports) == (f"ropeway-{role}", {p["targetPort"]: p["port"] for p in service["spec"]["ports"]})
    for role in ROLES:
        specs = {kind: thing["spec"] for (kind, name), thing in everything.items() if name == f"ropeway-{role}"}
        assert found(specs["PodDisruptionBudget"]["selector"]["matchLabels"], pods) == [role]
        assert found(specs["NetworkPolicy"]["podSelector"]["matchLabels"], pods) == [role]
        assert found(specs["ServiceMonitor"]["selector"]["matchLabels"], services) == [f"ropeway-{role}"]


def test_with_no_peers_named_only_routers_reach_workers():
    objects = render(secrets=SECRETS, networkPolicy={"clients": [], "scrapers": []})
    routers = {"podSelector": objects["Deployment", "ropeway-router"]["spec"]["selector"]}

    rules = [objects["NetworkPolicy", f"ropeway-{role}"]["spec"]["ingress"] for role in ROLES]

    assert rules == [[], [{"from": [routers], "ports": [{"port": "link"}]}]]


def test_clients_reach_the_http_port_only_when_it_is_asked_for_and_the_metrics_port_never(everything):
    def open_to_clients(objects, role):
        rules = objects["NetworkPolicy", f"ropeway-{role}"]["spec"]["ingress"]
        return [rule["ports"][0]["port"] for rule in rules if {"namespaceSelector": {}} in rule["from"]]

    default = render(secrets=SECRETS)

    assert [port["name"] for port in default["Service", "ropeway"]["spec"]["ports"]] == ["grpc"]
    assert [open_to_clients(default, role) for role in ROLES] == [["grpc"], []]
    assert [open_to_clients(everything, role) for role in ROLES] == [["grpc", "http"], []]
    rules = default["NetworkPolicy", "ropeway-router"]["spec"]["ingress"]
    assert [rule["ports"][0]["port"] for rule in rules if "monitoring" in str(rule["from"])] == ["http", "metrics"]
