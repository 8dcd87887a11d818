"""Internal: what both ends of the router-worker link must agree on, beyond `link.proto`."""

import zmq

SOCKET_OPTIONS: dict[int, int] = {
    zmq.LINGER: 0,
    # A full ZeroMQ queue drops or blocks. These have no mark of their own: a router sends a worker only a window of
    # requests, a worker sends one frame an iteration, and a peer that stops reading is cut off by the heartbeat.
    zmq.SNDHWM: 0,
    zmq.RCVHWM: 0,
    zmq.HEARTBEAT_IVL: 1000,
    zmq.HEARTBEAT_TIMEOUT: 10_000,
    zmq.MAXMSGSIZE: 64 << 20,
}


def endpoint(address: str) -> str:
    """HOST:PORT as ZeroMQ spells it. An ipc:// address passes through."""
    return address if "://" in address else f"tcp://{address}"
