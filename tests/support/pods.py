"""Stands in for a kubelet: runs a pod's container as a local process, with a loopback address of its own."""

import json
import math
import os
import random
import ssl
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

from chart import image_environment, instruction
from servers import eventually, launched

# Stands for /cache, so that kernels are not compiled afresh.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


@contextmanager
def container(arguments, environment, mounts):
    """The image's entry point and environment, and nothing of ours. Mount paths and 0.0.0.0 are replaced."""
    address = ".".join(map(str, [127, *random.SystemRandom().sample(range(2, 255), 3)]))

    def local(value):
        for path, folder in mounts.items():
            if Path(value).is_relative_to(path):
                return str(folder / Path(value).relative_to(path))
        return value.replace("0.0.0.0", address)

    arguments = [flag + equals + local(value) for flag, equals, value in (each.partition("=") for each in arguments)]
    environment = {name: local(value) for name, value in (image_environment() | environment).items()}
    [entry_point] = json.loads(instruction("ENTRYPOINT"))
    command = [Path(sys.executable).parent / entry_point]
    with launched(*arguments, command=command, env=environment, cwd=local(instruction("WORKDIR"))) as server:
        server.ip = address
        # Its ports are fixed, so nothing is sent to one until it is known to be ours.
        eventually(lambda: "HTTP on" in server.log or server.process.poll() is not None, seconds=200)
        assert server.process.poll() is None, server.log
        yield server


class Pod:
    """`sources` has the text of each key of each Secret and ConfigMap. `site` has a sitecustomize.py for the pod."""

    def __init__(self, stack, folder, template, sources, rewrite=lambda arguments: arguments, site=None):
        self.spec = template["spec"]
        self.terminated = math.inf
        [self.container] = self.spec["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        volumes = {each["name"]: _volume(folder, each, template, sources) for each in self.spec["volumes"]}
        mounts = {each["mountPath"]: volumes[each["name"]] for each in self.container["volumeMounts"]}
        variables = {each["name"]: _variable(each, sources) for each in self.container.get("env", ())}
        if site:
            mounts["/site"] = site
            variables["PYTHONPATH"] = "/site"
        self.server = stack.enter_context(container(rewrite(self.container["args"]), variables, mounts))

    def terminate(self):
        self.terminated = time.monotonic()
        self.server.process.terminate()

    def get(self, port, path, tls=None):
        """Returns the status and the text."""
        address = self.server.ip, self.ports[port]
        connection = HTTPSConnection(*address, timeout=10, context=tls) if tls else HTTPConnection(*address, timeout=10)
        with closing(connection):
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def passes(self, probe):
        """Like a kubelet, this shows no certificate and checks none."""
        assert self.server.process.poll() is None, self.server.log
        get, tls = self.container[f"{probe}Probe"]["httpGet"], ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        return 200 <= self.get(get["port"], get["path"], tls if get["scheme"] == "HTTPS" else None)[0] < 400


def _volume(pod_folder, volume, template, sources):
    if volume["name"] == "cache":
        return CACHE
    if claim := volume.get("persistentVolumeClaim"):
        shared = pod_folder.with_name(claim["claimName"])
        shared.mkdir(exist_ok=True)
        shared.chmod(0o2775)  # As fsGroup leaves it.
        return shared
    folder = pod_folder / volume["name"]
    files = {}
    if secret := volume.get("secret"):
        files = {item["path"]: sources[secret["secretName"]][item["key"]] for item in secret["items"]}
    elif "configMap" in volume:
        files = sources[volume["configMap"]["name"]]
    elif "downwardAPI" in volume:
        fields = {f"metadata.annotations['{key}']": text for key, text in template["metadata"]["annotations"].items()}
        files = {item["path"]: fields[item["fieldRef"]["fieldPath"]] for item in volume["downwardAPI"]["items"]}
    data = folder / "..data" if files else folder
    data.mkdir(parents=True)
    for name, text in files.items():
        (data / name).write_text(text)
        (data / name).chmod(secret["defaultMode"] if secret else 0o644)
        (folder / name).symlink_to(f"..data/{name}")
    return folder


def _variable(variable, sources):
    if source := variable.get("valueFrom"):
        return sources[source["secretKeyRef"]["name"]][source["secretKeyRef"]["key"]]
    return variable["value"]
