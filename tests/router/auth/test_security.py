import random
import re
import socket
import ssl
import stat
import subprocess
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from http.client import HTTPSConnection

import grpc
import pytest
import trustme
import zmq
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from grpc import StatusCode
from servers import ROPEWAY, Answer, eventually, failure_of, free_port, launched

from ropeway.cli.main import main
from ropeway.protos import inference_pb2 as api
from ropeway.protos import link_pb2
from ropeway.protos.errors import StartupError
from ropeway.protos.inference_pb2_grpc import InferenceStub
from ropeway.router.auth.access import Access
from ropeway.router.auth.api_keys import digest, read_api_keys
from ropeway.router.settings import RouterSettings, SecuritySettings
from ropeway.security.curve import watch_curve_keys
from ropeway.security.exposure import is_local_link
from ropeway.security.watched import Watched


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def code_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return StatusCode.OK


def issue(authority, folder):
    leaf = authority.issue_cert("127.0.0.1")
    leaf.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    leaf.private_key_pem.write_to_path(folder / "key.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")


def test_a_key_names_its_tenant_and_no_other(router, fake_worker, tmp_path):
    keys = tmp_path / "keys.toml"
    key = run("api-key", "search", "--api-keys", keys)
    server = router(fake_worker(), flags=["--api-keys", keys])

    for headers in {}, bearer("wrong"), bearer(digest(key)), {"authorization": key}, {"x-tenant": "search"}:
        assert failure_of(server.start(headers=headers)).code() == StatusCode.UNAUTHENTICATED
    for name in "Tokenize", "GetModelInfo", "GetStatus":
        call = getattr(server.stub, name)
        assert code_of(lambda: call(getattr(api, f"{name}Request")())) == StatusCode.UNAUTHENTICATED  # noqa: B023
    assert failure_of(server.start(headers=bearer(key), tenant="ads")).code() == StatusCode.PERMISSION_DENIED
    server.generate(max_tokens=1, headers=bearer(key) | {"x-llm-d-inference-fairness-id": "ads"})
    server.generate(max_tokens=1, headers=bearer(key), tenant="search")

    assert server.serving(), "a probe has no key"
    eventually(lambda: [each["tenant"] for each in server.usage()] == [""] * 6 + ["search"] * 2)
    assert key not in keys.read_text() + server.log


def test_keys_and_tenants_reload_under_a_live_stream_and_a_bad_file_changes_nothing(router, fake_worker, text_only):
    keys = text_only / "keys.toml"
    tenants = text_only / "tenants.toml"
    worker = fake_worker()
    old = run("api-key", "search", "--api-keys", keys)
    server = router(worker, flags=["--api-keys", keys], tenants="")
    worker.delay = 0.01
    live = server.start("ab", max_tokens=30_000, headers=bearer(old))
    responses = [next(live)]

    def outcome(key):
        return code_of(lambda: server.generate(max_tokens=1, headers=bearer(key)))

    keys.unlink()
    new = run("api-key", "search", "--api-keys", keys)
    tenants.write_text("[tenants.search]\nmax-concurrency = 1")
    eventually(lambda: server.log.count("Reloaded") == 2)
    assert outcome(old) == StatusCode.UNAUTHENTICATED
    eventually(lambda: outcome(new) == StatusCode.RESOURCE_EXHAUSTED)

    keys.write_text("[[keys]]\ntenant = 'search'\nsha256 = 'rw-a-key-by-mistake'")
    tenants.write_text("[tenants.search]\nweight = 'heavy'")
    eventually(lambda: server.log.count("Keeping the old settings") == 2)
    assert "needs a sha256" in server.log
    assert "weight is 'heavy'" in server.log
    assert "by-mistake" not in server.log
    assert outcome(new) == StatusCode.RESOURCE_EXHAUSTED
    assert server.metrics()["ropeway_config_reload_successful"] == {("api-keys",): 0, ("tenants",): 0}
    assert Answer([*responses, next(live), next(live)]).text.startswith("aba")
    live.cancel()


def test_mutual_tls_admits_only_known_certificates_and_reloads(router, fake_worker, tmp_path):
    first = trustme.CA()
    second = trustme.CA()
    issue(first, tmp_path)
    names = {"--tls-cert": "cert.pem", "--tls-key": "key.pem", "--tls-client-ca": "ca.pem"}
    server = router(fake_worker(), flags=[f"{flag}={tmp_path / name}" for flag, name in names.items()])

    def over_grpc(trusted, signer):
        own = signer and signer.issue_cert("client.example")
        pair = (own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()) if own else ()
        credentials = grpc.ssl_channel_credentials(trusted.cert_pem.bytes(), *pair)
        with grpc.secure_channel(server.address, credentials) as channel:
            request = api.GenerateRequest(prompt="hi", stopping={"max_tokens": 1})
            return code_of(lambda: list(InferenceStub(channel).Generate(request, timeout=10)))

    def get(trusted, path):
        context = ssl.create_default_context(cadata=trusted.cert_pem.bytes().decode())
        with closing(HTTPSConnection(server.http_address, context=context, timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def probe(trusted):
        return get(trusted, "/readyz")[0]

    assert over_grpc(first, first) == StatusCode.OK
    assert over_grpc(first, None) == over_grpc(first, second) == code_of(server.info) == StatusCode.UNAVAILABLE
    assert probe(first) == 200
    expiry = x509.load_pem_x509_certificate((tmp_path / "cert.pem").read_bytes()).not_valid_after_utc.timestamp()
    page = get(first, "/metrics")[1]
    assert float(re.search(r"^ropeway_tls_certificate_expiry_timestamp_seconds (.+)", page, re.M)[1]) == expiry

    issue(second, tmp_path)
    for name in names.values():
        (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + (tmp_path / name).read_bytes())
    eventually(lambda: "Reloaded" in server.log)
    assert (over_grpc(second, second), over_grpc(second, first)) == (StatusCode.OK, StatusCode.UNAVAILABLE)
    assert probe(second) == 200

    first.private_key_pem.write_to_path(tmp_path / "key.pem")
    eventually(lambda: "do not match" in server.log)
    assert (over_grpc(second, second), probe(second)) == (StatusCode.OK, 200)
    assert all(line.startswith("{") for line in server.log.splitlines()), "failed handshakes are not printed"


@pytest.mark.parametrize(
    ("key", "days", "cause"),
    [(ec.generate_private_key(ec.SECP521R1()), 1, "P-384"), (ec.generate_private_key(ec.SECP256R1()), -1, "expired")],
)
def test_a_certificate_that_no_client_would_take_is_refused(tmp_path, key, days, cause):
    name = x509.Name.from_rfc4514_string("CN=a")
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(2), now + timedelta(days))
    (tmp_path / "cert").write_bytes(builder.sign(key, SHA256()).public_bytes(Encoding.PEM))
    (tmp_path / "key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))

    with pytest.raises(StartupError, match=cause):
        Access(RouterSettings(), SecuritySettings(tls_cert=tmp_path / "cert", tls_key=tmp_path / "key"))


def test_a_worker_does_not_half_take_a_new_pair_of_keys(tmp_path):
    run("curve-keys", tmp_path / "old"), run("curve-keys", tmp_path / "new")
    keys = watch_curve_keys(tmp_path / "old/worker.toml", "worker")
    before = keys.value

    (tmp_path / "new/worker.toml").replace(tmp_path / "old/worker.toml")

    assert [keys.poll(), keys.poll(), keys.value] == [False, False, before]


def trust(path, key):
    """Adds to the list that ends the file. Brackets may be anywhere in a key, too."""
    path.write_text(path.read_text().removesuffix("]\n") + f', "{key}"]\n')


def test_a_worker_admits_only_listed_routers_and_keys_can_be_added_as_it_runs(stack, router, fake_worker, text_only):
    ours = text_only / "ours"
    theirs = text_only / "theirs"
    run("curve-keys", ours), run("curve-keys", theirs)
    assert stat.S_IMODE((ours / "router.toml").stat().st_mode) == 0o600
    keys = watch_curve_keys(ours / "worker.toml", "worker")
    worker = fake_worker(f"127.0.0.1:{free_port()}", curve=keys)
    # The stranger knows the worker's public key, which is no secret. It is the second that it tries.
    public = watch_curve_keys(ours / "router.toml", "router").value.peers[0].decode()
    trust(theirs / "router.toml", public)
    arguments = "router", text_only, f"--worker-address={worker.address}", "--http-port=0"
    port = free_port()
    stranger = stack.enter_context(launched(*arguments, f"--port={port}", "--curve-keys", theirs / "router.toml"))
    keyless = stack.enter_context(launched(*arguments, "--port=0"))

    assert router(worker, flags=["--curve-keys", ours / "router.toml"]).generate("ok", max_tokens=2).text == "ok"
    for refused in stranger, keyless:
        refused.logged("the handshake fails")
        assert refused.http("/readyz") == 503
    assert f"{worker.address} is refused: the handshake fails" in run("status", f"--target=127.0.0.1:{port}")

    added = watch_curve_keys(theirs / "worker.toml", "worker").value.peers[0].decode()
    trust(ours / "worker.toml", added)
    eventually(lambda: stranger.http("/readyz") == 200)
    assert keyless.http("/readyz") == 503
    assert "refused" not in run("status", f"--target=127.0.0.1:{port}")


@pytest.mark.parametrize("curve", [False, True])
def test_garbage_on_a_workers_port_harms_no_stream(router, fake_worker, text_only, curve):
    run("curve-keys", text_only)
    keys = watch_curve_keys(text_only / "worker.toml", "worker") if curve else None
    port = free_port()
    dice = random.Random(0)
    worker = fake_worker(f"127.0.0.1:{port}", curve=keys)
    server = router(worker, flags=["--curve-keys", text_only / "router.toml"] if curve else [])
    worker.allow(1)
    call = server.start("ab", max_tokens=200)
    responses = [next(call)]

    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        peer.connect(f"tcp://127.0.0.1:{port}")
        for frame in [link_pb2.ToWorker(cancel=1).SerializeToString(), *map(dice.randbytes, range(200))]:
            with suppress(zmq.Again):  # CURVE has cut it off.
                peer.send(frame, zmq.DONTWAIT)
        for junk in b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4096, *map(dice.randbytes, range(1, 2000, 50)):
            with socket.create_connection(("127.0.0.1", port)) as raw:
                raw.sendall(junk)
        worker.allow(None)
        answer = Answer([*responses, *call])

    assert (answer.text, answer.finish.timings.migrations) == ("ab" * 100, 0)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1"])
def test_listening_beyond_loopback_takes_protection_or_a_flag(host, tmp_path):
    issue(trustme.CA(), tmp_path)
    run("api-key", "a", "--api-keys", tmp_path / "keys.toml")
    tls = {"tls_cert": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    keys = {"api_keys": tmp_path / "keys.toml"}

    for settings in {}, tls, keys:
        with pytest.raises(StartupError, match="--insecure"):
            Access(RouterSettings(host=host), SecuritySettings(**settings))
    for settings in {"insecure": True}, tls | keys, tls | {"tls_client_ca": tmp_path / "ca.pem"}:
        Access(RouterSettings(host=host), SecuritySettings(**settings))
    assert not is_local_link(f"{host}:1")
    assert all(map(is_local_link, ["localhost:1", "tcp://127.0.0.2:1", "[::1]:1", "ipc:///a"]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("worker {0} --listen 192.0.2.1:1", "Give --curve-keys; or --insecure"),
        ("worker {0} --curve-keys {0}/router.toml", "this is a router's file"),
        ("serve {0} --tls-cert {0}/config.json --tls-key {0}/config.json", "in PEM"),
        ("serve {0} --tls-cert {0}/config.json", "go together"),
        ("curve-keys {0}", "exists already"),
        ("api-key a --api-keys {0}/router.toml", "only [[keys]] tables"),
    ],
)
def test_a_mistake_gets_one_line(text_only, arguments, cause):
    run("curve-keys", text_only)

    failed = subprocess.run([*ROPEWAY, *arguments.format(text_only).split()], capture_output=True, text=True)

    assert failed.returncode == 1
    [line] = failed.stderr.splitlines()
    assert cause in line


def test_a_keys_file_may_be_saved_in_any_usual_way(tmp_path):
    (path := tmp_path / "keys.toml").write_bytes(f'\ufeff[[Keys]]\r\nTenant = "a"\r\nSHA256 = "{"AB" * 32}"'.encode())

    key = run("api-key", "b", "--api-keys", path)

    assert read_api_keys(path) == {"ab" * 32: "a", digest(key): "b"}


def test_a_file_caught_half_written_is_not_used_and_a_swapped_link_is(tmp_path):
    (first := tmp_path / "first").write_text("old")
    (link := tmp_path / "link").symlink_to(first)
    watched = Watched("file", [link], link.read_text)

    first.write_text("")
    assert not watched.poll()
    link.unlink()
    assert [watched.poll(), watched.poll(), watched.value] == [False, False, "old"]
    (second := tmp_path / "second").write_text("new")
    link.symlink_to(second)

    assert [watched.poll(), watched.poll(), watched.poll(), watched.value] == [False, True, False, "new"]


def test_a_parser_that_raises_an_error_of_its_own_leaves_the_old_value(tmp_path):
    (path := tmp_path / "file").write_text("known")
    watched = Watched("file", [path], lambda: {"known": 1}[path.read_text()])

    path.write_text("unknown")

    assert [watched.poll(), watched.poll(), watched.value] == [False, False, 1]
    with pytest.raises(StartupError, match="unknown"):
        Watched("file", [path], lambda: {}[path.read_text()])
