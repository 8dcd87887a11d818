"""OpenTelemetry's standard variables, from the environment to a receiver."""

import os
from contextlib import closing

import pytest
from otlp import Receiver

from ropeway.cli.flags.settings import settings_from
from ropeway.cli.main import main
from ropeway.telemetry.settings import TelemetrySettings
from ropeway.telemetry.traces import tracing


@pytest.fixture
def receiver(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with closing(Receiver()) as receiver:
        yield receiver


def send_a_span(monkeypatch, receiver, variables):
    addresses = {protocol: url.removeprefix("http://") for protocol, url in receiver.endpoints.items()}
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value.format(**addresses))
    flags = main.commands["worker"].make_context("worker", ["model"]).params
    with tracing("test", settings_from(TelemetrySettings, flags)) as traces:
        traces.continue_from({}, "span", 0).end()


@pytest.mark.parametrize(
    "variables",
    [
        {"TRACES_ENDPOINT": "http://{grpc}"},
        {
            "TRACES_ENDPOINT": "http://{grpc}",
            "ENDPOINT": "http://{http}",
            "TRACES_PROTOCOL": "grpc",
            "PROTOCOL": "http",
        },
        {"ENDPOINT": "http://{http}", "TRACES_PROTOCOL": "http/protobuf"},
        {"ENDPOINT": "{grpc}", "INSECURE": "true"},
        {"TRACES_ENDPOINT": "{grpc}", "TRACES_INSECURE": "True", "INSECURE": "false"},
        {"ENDPOINT": "{http}", "PROTOCOL": "http/protobuf", "INSECURE": "true"},
    ],
    ids=str,
)
def test_a_span_arrives(monkeypatch, receiver, variables):
    send_a_span(monkeypatch, receiver, variables)

    assert [span.name for span in receiver.spans] == ["span"]


def test_the_endpoint_for_traces_is_a_whole_url(monkeypatch, receiver):
    send_a_span(monkeypatch, receiver, {"TRACES_ENDPOINT": "http://{http}/Own/path", "PROTOCOL": "http/protobuf"})

    assert receiver.paths == ["/Own/path"]


def test_an_endpoint_with_no_scheme_is_never_sent_plain_text_unasked(monkeypatch, receiver):
    send_a_span(monkeypatch, receiver, {"ENDPOINT": "{grpc}", "TRACES_TIMEOUT": "0.1"})

    assert receiver.spans == []
