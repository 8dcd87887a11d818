"""Rolls Deployments out for real: Kubernetes' own controllers, over stand-ins for a node, its DNS and a Service.

The node runs each pod as a local process, probes it, and ends it as a kubelet does.
"""

import json
import re
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from pods import Pod
from programs import program
from servers import eventually, launched

# Every pod's Python runs this, so that it looks names up in the node's file and nowhere else.
_RESOLVER = """
import json, pathlib, socket, uvloop

async def getaddrinfo(loop, host, port, **options):
    names = json.loads(pathlib.Path(__file__).with_name("names").read_text())
    addresses = names.get(host, []) if host.endswith(".") else [host]
    if not addresses:
        raise socket.gaierror(socket.EAI_NONAME, "no such name")
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port)) for address in addresses]

uvloop.Loop.getaddrinfo = getaddrinfo
"""


@contextmanager
def controllers(api):
    flags = f"--kubeconfig={api.kubeconfig}", "--controllers=deployment,replicaset", "--leader-elect=false"
    with launched(*flags, "--secure-port=0", command=[program("kube-controller-manager")]):
        yield


class Node:
    """`room` is the most pods of each component that fit, as if they had taken every GPU. Others always fit."""

    def __init__(self, api, namespace, folder, room):
        self._api = api
        self._namespace = namespace
        self._listed = partial(api.listed, namespace)
        self._services = {}
        self._folder = folder
        self._room = room
        self._seen = {}  # Each pod as the API server last gave it.
        self._tasks = {}
        self._ready = {}
        self._closing = threading.Event()
        self._pods = {}  # Every pod that has started.
        (folder / "sitecustomize.py").write_text(_RESOLVER)

    def endpoints(self, service):
        """The pods behind a Service, which are those that are ready and not being deleted."""
        selector = self._services[service]["spec"]["selector"].items()
        selected = [name for name, pod in self._seen.items() if selector <= pod["metadata"]["labels"].items()]
        return [self._pods[name] for name in selected if self._ready.get(name) and not self._deleted(name)]

    def wait_for_rollouts(self):
        """Until every Deployment has just its new pods, all available, and the old ones have exited."""

        def is_complete(deployment):
            status, wanted = deployment["status"], deployment["spec"]["replicas"]
            counts = {status.get(each) for each in ("replicas", "updatedReplicas", "availableReplicas")}
            return status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == {wanted}

        def are_complete():
            time.sleep(0.5)
            self._check()
            if not all(map(is_complete, self._listed("deployments").values())):
                return False
            return not any("deletionTimestamp" in pod["metadata"] for pod in self._listed("pods").values())

        eventually(are_complete, seconds=600)

    def _check(self):
        """Raises what went wrong with any pod."""
        for task in list(self._tasks.values()):
            if task.done():
                task.result()

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(64) as threads:
            self._tasks["node"] = threads.submit(self._watch, threads)
            try:
                yield self
            finally:
                self._closing.set()
        self._check()

    def _deleted(self, name):
        return "deletionTimestamp" in self._seen[name]["metadata"]

    def _watch(self, threads):
        while not self._closing.wait(0.3):
            pods = self._listed("pods")
            self._seen = self._seen | pods
            self._publish_names()
            for name in pods.keys() - self._tasks.keys():
                if self._fits(name):
                    self._tasks[name] = threads.submit(self._run, name)

    def _fits(self, name):
        def component(name):
            return self._seen[name]["metadata"]["labels"]["app.kubernetes.io/component"]

        running = [component(each) for each, task in self._tasks.items() if each in self._seen and not task.done()]
        return running.count(component(name)) < self._room.get(component(name), 64)

    def _publish_names(self):
        self._services = self._listed("services")
        names = {
            f"{name}.{self._namespace}.svc.cluster.local.": [pod.server.ip for pod in self.endpoints(name)]
            for name in self._services
        }
        (self._folder / "names.new").write_text(json.dumps(names))
        (self._folder / "names.new").replace(self._folder / "names")

    def _run(self, name):
        path = f"/api/v1/namespaces/{self._namespace}/pods/{name}"
        self._api.request("POST", f"{path}/binding", {"metadata": {"name": name}, "target": {"name": "node"}})
        sources = {each: thing.get("data", {}) for each, thing in self._listed("configmaps").items()}
        with ExitStack() as stack:
            pod = Pod(stack, self._folder / name, self._seen[name], sources, site=self._folder)
            stack.callback(pod.server.process.kill)
            stack.callback(lambda: print(name, *re.findall(r"^(?!.*ropeway.usage).*", pod.server.log, re.M), sep="\n"))
            self._pods[name] = pod
            while not self._deleted(name):
                with suppress(TimeoutError):  # A kubelet forgives one slow probe too.
                    self._report(name, path, pod.passes("readiness"))
                if self._closing.wait(0.5):
                    return
            pod.terminate()
            deadline = pod.terminated + pod.spec["terminationGracePeriodSeconds"]
            while pod.server.process.poll() is None and time.monotonic() < deadline:
                if self._closing.wait(0.1):
                    return
            assert pod.server.process.poll() == 0, pod.server.log
        self._api.request("DELETE", f"{path}?gracePeriodSeconds=0")

    def _report(self, name, path, ready):
        if self._ready.get(name) != ready:
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}]
            body = {"status": {"phase": "Running", "conditions": conditions}}
            status, text = self._api.request("PATCH", f"{path}/status", body)
            assert status == 200, text
            self._ready[name] = ready


@contextmanager
def cluster_ip(node, name, port):
    """Yields a Service's address. As with kube-proxy, a connection stays with its pod for as long as it is open."""

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            for pod in node.endpoints(name)[:1]:
                with socket.create_connection((pod.server.ip, pod.ports[port])) as inner:
                    threading.Thread(target=copy, args=(self.request, inner), daemon=True).start()
                    copy(inner, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
