"""Internal: what both ends of the router-worker link must agree on, beyond `link.proto`."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq

from ropeway.protos.images import MAX_PIXEL_BYTES
from ropeway.protos.pipeline import read_pipeline

MAX_VOCABULARIES = 64  # That a worker keeps for one router.
_OPTIONS: dict[int, int] = {
    zmq.LINGER: 0,
    # A full ZeroMQ queue drops or blocks. These need no high-water mark: a router sends a worker only a window of
    # requests, a worker sends one frame an iteration, and a peer that stops reading is cut off by the heartbeat.
    zmq.SNDHWM: 0,
    zmq.RCVHWM: 0,
    zmq.HEARTBEAT_IVL: 1000,
    zmq.HEARTBEAT_TIMEOUT: 5000,
    zmq.MAXMSGSIZE: (64 << 20) + MAX_PIXEL_BYTES,
}
_IN_EVERY_CONFIG = ("model_type", "hidden_size")
_COMPARED = (
    *_IN_EVERY_CONFIG,
    *("vocab_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("num_experts", "num_experts_per_tok", "rope_theta", "rms_norm_eps", "eos_token_id"),
)
# A float may have been through 32 bits, and a quantizer may pad the MLP to a whole number of groups for each rank.
_TOLERANCES = {"rope_theta": 1e-6, "rms_norm_eps": 1e-6, "intermediate_size": 0.01}
_MORE_EOS = "generation_eos_token_id"
_SYNONYMS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "num_local_experts": "num_experts",
}


def prepare(socket: zmq.Socket[Any], address: str) -> str:
    """Set a socket up for HOST:PORT or an ipc:// path, and return the address as ZeroMQ spells it."""
    for option, value in (_OPTIONS | {zmq.IPV6: int("[" in address)}).items():
        socket.set(option, value)
    # ZeroMQ looks names up when it connects, but not when it binds.
    return address if "://" in address else "tcp://" + re.sub("^localhost:", "127.0.0.1:", address)


def config_digest(folder: Path) -> str:
    """The settings of config.json, as JSON, by which a router, which has no weights, knows a worker of its model.

    For a model that embeds or scores, it also has the task and the head.
    The format of the weights and the length of the context are left out, since versions of one model differ in them.
    """
    config = _given(json.loads((folder / "config.json").read_bytes()))
    config = _given(config.get("text_config")) | config
    config = _given(config.get("rope_parameters")) | config
    config |= {usual: config[own] for own, usual in _SYNONYMS.items() if own in config and usual not in config}
    settings = dict.fromkeys(_IN_EVERY_CONFIG) | {key: config[key] for key in _COMPARED if key in config}
    if isinstance(model_type := settings["model_type"], str):
        settings["model_type"] = model_type.removesuffix("_text")  # The same model, without its vision tower.
    if "eos_token_id" in settings:
        settings["eos_token_id"] = _listed(settings["eos_token_id"])
    generation = folder / "generation_config.json"
    with suppress(OSError, ValueError):  # A worker needs no such file, and a router has reported any fault in it.
        settings[_MORE_EOS] = _listed(_given(json.loads(generation.read_bytes())).get("eos_token_id", []))
    if pipeline := read_pipeline(folder):
        settings |= {"task": pipeline.task, "head": pipeline.head.settings()}
    return json.dumps(settings)


def config_difference(router_digest: str, worker_digest: str) -> str | None:
    """Name a setting in which the two differ. One that either leaves out is skipped, since saving writes defaults."""
    if router_digest == worker_digest:
        return None
    ours, theirs = json.loads(router_digest), json.loads(worker_digest)
    ours, theirs = ({"task": "generate"} | each | each.get("head", {}) for each in (ours, theirs))
    for key in ("task", *_COMPARED, *ours.get("head", ())):
        if key in ours and key in theirs and not _agree(key, ours, theirs[key]):
            return f"its {key} is {json.dumps(theirs[key])}, and this router's is {json.dumps(ours[key])}"
    return None


def _agree(key: str, ours: dict[str, Any], theirs: Any) -> bool:
    if key == "eos_token_id":  # The router ends a turn, so it must know each token that the worker's model ends with.
        return all(token in ours[key] + ours.get(_MORE_EOS, []) for token in theirs)
    if isinstance(ours[key], int | float) and isinstance(theirs, int | float):
        return math.isclose(ours[key], theirs, rel_tol=_TOLERANCES.get(key, 0))
    return bool(ours[key] == theirs)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _given(settings: Any) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None} if isinstance(settings, dict) else {}
