"""Routers and workers, started with the arguments, environment and files that the chart gives them."""

import json
import re
import ssl
import subprocess

import trustme
from chart import CHART, DEPLOY, SECRETS, pod_of, render
from click.testing import CliRunner
from google.protobuf.json_format import Parse
from pods import Pod
from programs import program
from servers import Answer, eventually

from ropeway.cli.main import main
from ropeway.protos.inference_pb2 import GenerateResponse

NAME = "ropeway.llm.svc"


def make_secrets(folder):
    """Returns their contents, and an API key. A client's files are left in the folder."""

    def ropeway(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout.strip()

    def text(blob):
        return blob.bytes().decode()

    servers, clients = trustme.CA(), trustme.CA()
    server = servers.issue_cert(NAME)
    servers.cert_pem.write_to_path(folder / "ca.crt")
    clients.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(folder / "client.pem")
    key = ropeway("api-key", "search", "--api-keys", folder / "api-keys.toml")
    ropeway("curve-keys", folder / "curve")
    tls = {"tls.crt": server.cert_chain_pems[0], "tls.key": server.private_key_pem, "ca.crt": servers.cert_pem}
    return key, {
        SECRETS["tls"]: {name: text(blob) for name, blob in tls.items()},
        SECRETS["clientCA"]: {"ca.crt": text(clients.cert_pem)},
        SECRETS["apiKeys"]: {"api-keys.toml": (folder / "api-keys.toml").read_text()},
        SECRETS["curve"]: {path.name: path.read_text() for path in (folder / "curve").iterdir()},
        SECRETS["hfToken"]: {"token": "unused"},
    }


def scrape(pod, monitor, sources):
    """As its ServiceMonitor says to, except that the connection is made by address and the name is compared here."""
    [endpoint], tls = monitor["spec"]["endpoints"], None
    if endpoint.get("scheme") == "https":
        authority = endpoint["tlsConfig"]["ca"]["secret"]
        tls = ssl.create_default_context(cadata=sources[authority["name"]][authority["key"]])
        tls.check_hostname = False
        assert endpoint["tlsConfig"]["serverName"] == NAME
    status, text = pod.get(endpoint["port"], "/metrics", tls)
    assert status == 200
    return text


def test_the_charts_pods_pass_their_probes_stream_an_answer_and_drain(tiny, stack, tmp_path):
    grpcurl = program("grpcurl")
    objects = render(
        f"--values={CHART}/values-cpu.yaml",
        model=str(tiny),
        secrets=SECRETS,
        tenants="[tenants.search]\nweight = 3\n",
        router={"drainDelaySeconds": 2, "maxConnectionAgeSeconds": 0, "flags": {"max-queued-tokens": 16_000_000}},
        worker={"flags": {"threads": 1, "prefix-cache": False}},
        monitoring={"serviceMonitor": {"enabled": True}},
    )
    key, sources = make_secrets(tmp_path)
    sources["ropeway-tenants"] = objects["ConfigMap", "ropeway-tenants"]["data"]
    workers = [Pod(stack, tmp_path / f"worker{number}", pod_of(objects, "worker"), sources) for number in range(2)]
    for worker in workers:
        eventually(lambda worker=worker: worker.passes("startup"), seconds=200)

    def resolve(arguments):
        assert objects["Service", "ropeway-worker"]["spec"]["clusterIP"] == "None"
        name = "ropeway-worker.llm.svc.cluster.local."
        [flag] = [each for each in arguments if name in each]
        return [each for each in arguments if each != flag] + [flag.replace(name, each.server.ip) for each in workers]

    router = Pod(stack, tmp_path / "router", pod_of(objects, "router"), sources, resolve)
    eventually(lambda: router.passes("readiness"))
    assert all(pod.passes(probe) for pod in [router, *workers] for probe in ("startup", "readiness", "liveness"))

    request = {"prompt": "hi", "stopping": {"max_tokens": 20, "ignore_eos": True}}
    call = [grpcurl, "-cacert=ca.crt", "-cert=client.pem", "-key=client.pem", f"-authority={NAME}"]
    call += ["-H", f"authorization: Bearer {key}", "-d", json.dumps(request)]
    call += [f"{router.server.ip}:{router.ports['grpc']}", "ropeway.v1.Inference/Generate"]
    printed = subprocess.check_output(call, cwd=tmp_path, text=True)
    answer = Answer([Parse(each, GenerateResponse()) for each in re.findall(r"^\{.*?^\}", printed, re.M | re.S)])
    assert len(answer.tokens) == 20, printed
    assert answer.responses[-1].HasField("finish")

    monitors = [objects["ServiceMonitor", f"ropeway-{role}"] for role in ("router", "worker")]
    eventually(lambda: re.search(r"^ropeway_workers_ready 2", scrape(router, monitors[0], sources), re.M))
    assert 'ropeway_tenant_requests_total{tenant="search"} 1' in scrape(router, monitors[0], sources)
    for_scaling = re.findall(r"(ropeway_\w+)\{", (DEPLOY / "helm/prometheus-adapter.yaml").read_text())
    assert set(for_scaling) <= set(re.findall(r"^\w+", scrape(workers[0], monitors[1], sources), re.M))

    router.server.process.terminate()
    eventually(lambda: not router.passes("readiness"))
    for worker in workers:
        worker.server.process.terminate()
    for pod in [router, *workers]:
        assert pod.server.process.wait(pod.spec["terminationGracePeriodSeconds"]) == 0
