"""A real Kubernetes API server on a real etcd, on loopback. No controller or node runs, but cluster.py has both."""

import json
import secrets
import ssl
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPSConnection

import trustme
from programs import program
from servers import eventually, free_port, launched


class ApiServer:
    def __init__(self, folder, port):
        self._port = port
        self._token = secrets.token_hex()
        authority = trustme.CA()
        self._tls = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
        certificate.private_key_pem.write_to_path(folder / "tls.key")
        authority.cert_pem.write_to_path(folder / "ca.crt")
        (folder / "tokens.csv").write_text(f"{self._token},tester,1,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.crt"}
        settings = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(settings))

    def request(self, method, path, body=None):
        """Returns the status and the text."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        with closing(HTTPSConnection("127.0.0.1", self._port, context=self._tls, timeout=60)) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def listed(self, namespace, plural):
        """The objects of one kind, by name."""
        group = "apis/apps/v1" if plural in ("deployments", "replicasets") else "api/v1"
        _, text = self.request("GET", f"/{group}/namespaces/{namespace}/{plural}")
        return {each["metadata"]["name"]: each for each in json.loads(text)["items"]}

    def create(self, thing, namespace=None, dry_run=False):
        """Returns why it was refused, or None. An unknown field is a reason."""
        version = thing["apiVersion"]
        plural = f"{thing['kind'].lower()}s".replace("cys", "cies")
        scope = f"/namespaces/{namespace}" if namespace else ""
        path = f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}?fieldValidation=Strict"
        status, text = self.request("POST", path + "&dryRun=All" * dry_run, thing)
        return None if status == 201 else text


@contextmanager
def api_server(folder):
    etcd = program("etcd")
    server = program("kube-apiserver")
    clients = f"http://127.0.0.1:{free_port()}"
    peers = f"http://127.0.0.1:{free_port()}"
    port = free_port()
    api = ApiServer(folder, port)
    commands = {
        etcd: [
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ],
        server: [
            f"--etcd-servers={clients}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # It would refuse a loopback address.
            f"--secure-port={port}",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            "--service-account-key-file=tls.key",
            "--service-account-signing-key-file=tls.key",
            "--service-cluster-ip-range=10.96.0.0/24",
        ],
    }
    with ExitStack() as stack:
        started = []
        for name, flags in commands.items():
            started.append(stack.enter_context(launched(*flags, command=[name], cwd=folder)))
            stack.callback(started[-1].process.kill)  # A polite stop takes seconds.

        def ready():
            for each in started:
                assert each.process.poll() is None, each.log
            with suppress(ConnectionError):
                return api.request("GET", "/readyz")[0] == 200

        eventually(ready, seconds=120)
        yield api
