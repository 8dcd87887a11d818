"""The router's end of the link, for tests that speak to a worker frame by frame."""

import zmq

from ropeway.protos import link_pb2


class Peer:
    def __init__(self, address):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.rcvtimeo = 20_000
        self.socket.linger = 0
        self.socket.connect(address)
        self.send(hello={})
        self.welcome = self.receive().welcome
        assert self.welcome.protocol == link_pb2.PROTOCOL_VERSION
        assert self.receive().iteration.HasField("load")

    def send(self, **message):
        self.socket.send(link_pb2.ToWorker(**message).SerializeToString())

    def receive(self):
        return link_pb2.ToRouter.FromString(self.socket.recv())

    def tokens(self, count):
        tokens = []
        while len(tokens) < count:
            tokens += self.receive().iteration.tokens
        return tokens
