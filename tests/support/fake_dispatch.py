"""A real dispatcher between fake callers and fake workers, on a clock that moves only when a test moves it."""

from contextlib import ExitStack
from dataclasses import dataclass

from ropeway.fairness.queue import NORMAL
from ropeway.protos import link_pb2
from ropeway.router.auth.tenants import Tenants
from ropeway.router.errors import RequestError
from ropeway.router.requests.stream import Stream
from ropeway.router.requests.validation import ValidRequest
from ropeway.router.scheduling.dispatcher import Dispatcher
from ropeway.router.scheduling.quotas import Quotas
from ropeway.router.settings import RouterSettings

PIECES = {token: bytes([token]) for token in range(128)}


def next_token(prompt, output):
    """The token depends on every one before it, so a lost or repeated token changes the rest of the answer."""
    return ord("a") + (sum(prompt) + sum(output) + len(output)) % 26


def undisturbed(prompt, length):
    output = []
    for _ in range(length):
        output.append(next_token(prompt.encode(), output))
    return output


@dataclass(eq=False)
class FakeTimer:
    clock: "FakeClock"
    due: float
    callback: object

    def cancel(self):
        if self in self.clock.timers:
            self.clock.timers.remove(self)


class FakeClock:
    def __init__(self):
        self.time = 100.0
        self.timers = []

    def now(self):
        return self.time

    def after(self, seconds, callback):
        self.timers.append(FakeTimer(self, self.time + seconds, callback))
        return self.timers[-1]

    def advance(self, seconds):
        end = self.time + seconds
        while due := [timer for timer in self.timers if timer.due <= end]:
            timer = min(due, key=lambda each: each.due)
            self.timers.remove(timer)
            self.time = timer.due
            timer.callback()
        self.time = end


class FakeLink:
    """A link to a worker that runs requests in their order of arrival, one token each in an iteration."""

    def __init__(self, address, fleet, slots):
        self.address = address
        self.slots = slots
        self.submits = []  # Every Submit that it was sent.
        self.cancels = []
        self.outputs = {}  # The output so far of each live attempt, by id.
        self.draining = False
        self.overdue = False
        self._fleet = fleet
        self._started = set()

    def send(self, message):
        if message.HasField("submit"):
            self.submits.append(message.submit)
            self.outputs[message.submit.id] = list(message.submit.output)
        else:
            self.cancels.append(message.cancel)
            self.outputs.pop(message.cancel, None)

    def drop(self):
        self._fleet.left(self)

    def prompts(self):
        return [bytes(list(submit.prompt)).decode() for submit in self.submits]

    def run(self):
        """Run one iteration, and return its frame without delivering it."""
        frame = link_pb2.Iteration()
        for submit in [each for each in self.submits if each.id in self.outputs][: self.slots]:
            if submit.id not in self._started:
                self._started.add(submit.id)
                frame.started.append(submit.id)
                frame.cached_tokens.append(0)
            output = self.outputs[submit.id]
            frame.ids.append(submit.id)
            frame.indexes.append(len(output))
            output.append(next_token(submit.prompt, output))
            frame.tokens.append(output[-1])
            if len(output) == submit.max_tokens:
                del self.outputs[submit.id]
        frame.load.CopyFrom(self._load())
        return frame

    def deliver(self, frame):
        self._fleet.iterated(self, frame)

    def step(self, iterations=1):
        for _ in range(iterations):
            self.deliver(self.run())

    def report(self, **fields):
        """Deliver a frame with the present load and only these other fields."""
        self.deliver(link_pb2.Iteration(load=self._load(), **fields))

    def drain(self, overdue=False):
        self.draining = True
        self.overdue = overdue
        self.report()

    def _load(self):
        running = len(self._started & self.outputs.keys())
        received = self.submits[-1].id if self.submits else 0
        waiting = len(self.outputs) - running
        state = {"draining": self.draining, "overdue": self.overdue}
        return link_pb2.Load(running=running, waiting=waiting, received=received, **state)


class Caller:
    """Holds a request open as a front end does, until `leave`."""

    def __init__(self, prompt, max_tokens, stops, adapter, image_tokens=()):
        self.prompt = prompt
        self.max_tokens = max_tokens
        name, digest = adapter
        submit = link_pb2.Submit(prompt=prompt.encode(), max_tokens=max_tokens, adapter=digest)
        request = ValidRequest(submit, stops, {}, adapter=name, image_tokens=image_tokens)
        self.stream = Stream("id", request, PIECES, arrived=0.0)
        self.contexts = ExitStack()

    @property
    def error(self):
        return self.stream._error

    @property
    def completed(self):
        return self.error is None and self.stream.output == undisturbed(self.prompt, self.max_tokens)

    def leave(self):
        self.contexts.close()


class Rig:
    def __init__(self, tenants=None, shared=None, quotas=None, **settings):
        self.clock = FakeClock()
        quotas = quotas or Quotas(Tenants(tenants or {}), shared)
        self.dispatcher = Dispatcher(RouterSettings(**settings), quotas, "", self.clock, 0, shared)
        self.links = []
        self._callers = []  # A caller that was garbage-collected would leave.

    def worker(self, slots=1, **welcome):
        fleet = self.dispatcher.fleet
        link = FakeLink(f"w{len(self.links)}", fleet, slots)
        self.links.append(link)
        fleet.list_only(set(self.links))
        welcome |= {"protocol": link_pb2.PROTOCOL_VERSION, "max_num_seqs": slots, "instance": link.address}
        fleet.joined(link, link_pb2.Welcome(**welcome))
        return link

    def call(
        self,
        prompt="hi",
        max_tokens=4,
        tenant="a",
        priority=NORMAL,
        seconds_left=None,
        stops=(),
        adapter=("", ""),
        pin=None,
        image_tokens=(),
    ):
        caller = Caller(prompt, max_tokens, stops, adapter, image_tokens)
        self._callers.append(caller)
        try:
            scheduling = caller.contexts.enter_context(self.dispatcher.admitted(tenant, priority, seconds_left))
            caller.contexts.enter_context(self.dispatcher.running(caller.stream, scheduling, pin))
        except RequestError as error:
            caller.stream.fail(error)
            caller.leave()
        return caller
