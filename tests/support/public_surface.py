"""Describes the public interface of whichever ropeway is importable, as a list of facts for each public name.

It also runs against a release, so it imports only what a release has too.
"""

import contextlib
import inspect
import io
import json
import runpy
from collections import defaultdict
from http.client import HTTPConnection
from unittest.mock import patch

import click
import msgspec
import yaml
from google.protobuf.descriptor_pb2 import DescriptorProto
from prometheus_client.parser import text_string_to_metric_families
from servers import eventually

from ropeway import client
from ropeway.cli.main import main
from ropeway.loadtest.saved.runs import read_results
from ropeway.loadtest.selftest.suite import STEPS
from ropeway.protos import inference_pb2, inference_pb2_grpc

_CLIENT_PROTOCOLS = {f"__{name}__" for name in ("init", "enter", "exit", "aenter", "aexit", "iter", "aiter", "next")}
_OPERATIONS_ROUTES = dict.fromkeys(["GET /healthz", "GET /readyz", "GET /metrics"])
_CHAT = {"messages": [{"role": "user", "content": "hi"}]}
_ROUTER_ROUTES = _OPERATIONS_ROUTES | {
    "GET /v1/models": None,
    "GET /v1/models/tiny": None,
    "POST /v1/completions": {"prompt": "hi", "max_tokens": 1, "temperature": 0},
    "POST /v1/chat/completions": _CHAT | {"max_tokens": 1, "temperature": 0},
    "POST /v1/responses": {"input": "hi", "max_output_tokens": 16, "temperature": 0},
    "POST /v1/messages": _CHAT | {"max_tokens": 1, "temperature": 0},
    "POST /v1/messages/count_tokens": _CHAT,
    "POST /tokenize": {"prompt": "hi"},
    "POST /detokenize": {"tokens": [104]},
    "GET /health": None,
    "GET /version": None,
}


def leaves(value, path=()):
    """Yields the path and the value of everything in a JSON document that holds nothing else."""
    if isinstance(value, dict | list | tuple) and value:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*path, key))
    else:
        yield path, value


def keys_of(document):
    """Every dotted path in a JSON document, without the indexes of lists or the token ids that serve as keys."""
    paths = {tuple(key for key in path if not str(key).isdigit()) for path, _ in leaves(document)}
    return sorted({".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)})


def commands():
    found = {"ropeway selftest --step STEP": list(STEPS)} | command_line("ropeway", main)
    for name, command in main.commands.items():
        found |= command_line(f"ropeway {name}", command)
    return found


def modules(names):
    """Runs each module as `python -m` would, but stops it where it would read its arguments."""
    found = {}
    for name in names:
        with (
            patch.object(click.Command, "main", autospec=True) as run,
            contextlib.redirect_stdout(io.StringIO()) as out,
        ):
            runpy.run_module(name, run_name="__main__")
        found[name] = ["prints"] if out.getvalue() else []
        if run.called:
            found |= command_line(name, run.call_args.args[0])
    return found


def command_line(name, command):
    found = {name: [f"requires {[each.opts[0] for each in command.params if each.required]}"]}
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for parameter in command.params:
        variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or []
        facts = [*parameter.opts[1:], *parameter.secondary_opts, *variables, *getattr(parameter.type, "choices", ())]
        if parameter in arguments:
            facts.append(f"argument {arguments.index(parameter)}")
        elif parameter.is_flag:
            facts.append("switch")
        else:
            facts.append("values" if parameter.multiple else "value")
        found[f"{name} {parameter.opts[0]}"] = facts
        for opposite in parameter.secondary_opts:  # When a default changes, the two names change places.
            found[f"{name} {opposite}"] = [
                *parameter.opts,
                f"ROPEWAY_{opposite[2:].replace('-', '_').upper()}",
                "switch",
            ]
    return found


def python_client():
    found = {}
    for name in client.__all__:
        value = getattr(client, name)
        found[name] = []
        if not inspect.isclass(value):
            continue
        bases = [base for base in value.__mro__[1:] if base.__name__ in client.__all__ or base.__module__ == "builtins"]
        found[name] += [f"is {base.__name__}" for base in bases if base is not object]
        found[name] += sorted(key for key in inspect.get_annotations(value) if not key.startswith("_"))
        for member_name, member in inspect.getmembers(value):
            if member_name.startswith("_") and member_name not in _CLIENT_PROTOCOLS:
                continue
            if isinstance(member, property):
                found[name].append(member_name)
            elif inspect.isfunction(member):
                found[f"{name}.{member_name}"] = _signature(member)
    return found


def _signature(function):
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    facts = ["async" if inspect.iscoroutinefunction(function) else "sync"]
    facts.append(f"requires {[each.name for each in named if each.default is each.empty]}")
    for position, parameter in enumerate(parameters):
        text = str(parameter.replace(annotation=parameter.empty))
        facts.append(f"{position}: {text}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else text)
    return facts


def grpc_api():
    file = inference_pb2.DESCRIPTOR
    found = {"inference_pb2_grpc": [name for name in vars(inference_pb2_grpc) if "Inference" in name]}
    for service in file.services_by_name.values():
        for method in service.methods:
            reply = "stream of" if method.server_streaming else "one"
            found[method.full_name] = [f"takes {method.input_type.name}", f"gives {reply} {method.output_type.name}"]
    enums = list(file.enum_types_by_name.values())
    messages = list(file.message_types_by_name.values())
    for message in messages:
        messages += message.nested_types
        enums += message.enum_types
        found[message.full_name] = [_field(field) for field in message.fields]
    for enum in enums:
        found[enum.full_name] = [f"{value.name} = {value.number}" for value in enum.values]
    return found


def _field(field):
    named_type = field.message_type or field.enum_type
    field.containing_type.CopyToProto(message := DescriptorProto())  # Only here do all protobuf versions show labels.
    declared = message.field[field.index]
    label = "repeated" if declared.label == declared.LABEL_REPEATED else "optional" if field.has_presence else "plain"
    oneof = f" in {field.containing_oneof.name}" if field.containing_oneof else ""
    return f"{label} {named_type.name if named_type else f'type {field.type}'} {field.name} = {field.number}{oneof}"


def helm_values(chart):
    values = yaml.safe_load((chart / "values.yaml").read_text())
    return {name: keys_of(value) for name, value in values.items()}


def keys_read(paths):
    """The keys of saved runs that reports read."""
    return {"run": keys_of([msgspec.to_builtins(run.test) for run in read_results(paths).runs])}


def servers(server, worker):
    """The routes, metrics and usage records of `ropeway serve` with a model called tiny, and of a lone worker."""
    found = {}
    for route, body in _ROUTER_ROUTES.items():
        found[f"serve {route}"] = _response(server, route, body)
    for route in _OPERATIONS_ROUTES:
        status = worker.http(route.removeprefix("GET "))
        found[f"worker {route}"] = ["served"] if status in (200, 503) else []  # It may still be loading.
    found["serve log ropeway.usage"] = keys_of(eventually(server.usage))
    return found | _metrics("serve", server) | _metrics("worker", worker)


def _response(server, route, body):
    headers = {"Content-Type": "application/json"}
    with contextlib.closing(HTTPConnection(server.http_address, timeout=30)) as connection:
        connection.request(*route.split(), body and json.dumps({"model": "tiny"} | body), headers)
        response = connection.getresponse()
        content = response.read()
    is_json = "json" in response.getheader("Content-Type", "")
    return [f"status {response.status}", *(keys_of(json.loads(content)) if is_json else [])]


def _metrics(role, server):
    found = defaultdict(set)
    for family in text_string_to_metric_families(server.get("/metrics")[1]):
        for sample in family.samples:
            if sample.name.startswith("ropeway_"):
                facts = found[f"{role} metric {family.name}"]
                facts |= {family.type, f"labels {sorted(sample.labels.keys() - {'le'})}"}
                facts |= {f"{name}={value}" for name, value in sample.labels.items() if name not in ("le", "tenant")}
    return {name: sorted(facts) for name, facts in found.items()}
