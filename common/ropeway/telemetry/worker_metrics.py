"""A worker's metrics, made from the frames that it sends. So its router can make the very same, as `serve` does."""

from collections import Counter

from ropeway.protos import link_pb2
from ropeway.telemetry.metrics import COUNTS, SECONDS, Histogram, Page

WAITING = "Requests that wait in this router, or in this worker. No request waits in both."
_FALLBACKS = "Kernels that failed their check at the start, and were replaced by slower ones."
_LOADED = "Tokens whose keys and values were loaded from a tier, and so not computed."
_TOWER_RUNS = "Images, or tiles of images, that the vision tower has encoded."
_IMAGE_HITS = "Images or tiles whose embeddings were cached. Those whose blocks were cached too are not counted."
_IMAGE_USAGE = "The share of the cache of images' embeddings that is filled."
_ADAPTERS = "Adapters that are served, that are on the device, or that failed to load."


class WorkerMetrics:
    """Counts go on through restarts of the worker."""

    def __init__(self) -> None:
        self._welcome, self._load = link_pb2.Welcome(), link_pb2.Load()
        self._preemptions = self._drafted = self._accepted = 0
        self._tower_runs = self._image_hits = 0
        self._loaded: Counter[str] = Counter()  # By tier.
        self._adapters: dict[str, int] = {}
        self._sequences, self._tokens, self._seconds = Histogram(COUNTS[:13]), Histogram(COUNTS), Histogram(SECONDS)

    def joined(self, welcome: link_pb2.Welcome) -> None:
        self._welcome, self._load = welcome, welcome.load
        self._adapters.clear()
        self.heard_of_adapters(welcome)

    def heard_of_adapters(self, message: link_pb2.Welcome | link_pb2.Iteration) -> None:
        if message.HasField("adapters"):
            self._adapters.update(served=len(message.adapters.digests), failed=len(message.adapters.failures))
        if message.HasField("resident"):
            self._adapters["resident"] = len(message.resident.digests)

    def left(self) -> None:
        self.joined(link_pb2.Welcome())

    def reported(self, load: link_pb2.Load) -> None:
        """It must hear of every iteration."""
        last, self._load = self._load, load
        for tier, tokens in load.loaded_tokens.items():
            self._loaded[tier] += tokens - last.loaded_tokens.get(tier, 0)
        if self._welcome.max_image_tokens:
            self._tower_runs += load.images.encoded - last.images.encoded
            self._image_hits += load.images.cache_hits - last.images.cache_hits
        before, now = last.totals, load.totals
        if now.iterations > before.iterations:
            self._sequences.observe(now.sequences - before.sequences)
            self._tokens.observe(load.computed_tokens - last.computed_tokens)
            self._seconds.observe(now.busy_seconds - before.busy_seconds)
            self._preemptions += now.preemptions - before.preemptions
            self._drafted += now.drafted_tokens - before.drafted_tokens
            self._accepted += now.accepted_tokens - before.accepted_tokens

    def write(self, page: Page, **labels: str) -> None:
        welcome, load = self._welcome, self._load
        for name, text, value in (
            ("requests_running", "Requests in the batch.", load.running),
            ("requests_waiting", WAITING, load.waiting),
            ("kv_cache_usage_ratio", "The share of the KV cache that live requests hold.", load.kv_usage),
            ("kv_cache_capacity_tokens", "The size of the KV cache.", welcome.kv_cache_tokens),
            ("max_sequences", "The most sequences that an iteration may have.", welcome.max_num_seqs),
            ("device_memory_used_bytes", "GPU memory in use, or a CPU worker's resident memory.", load.memory_used),
            ("device_memory_limit_bytes", "The GPU's memory, or the container's.", load.memory_limit),
        ):
            page.gauge(name, text, value, **labels)
        page.gauge("kernel_fallbacks", _FALLBACKS, len(welcome.fallbacks), **labels)
        for state, count in self._adapters.items():
            page.gauge("adapters", _ADAPTERS, count, state=state, **labels)
        page.counter("preemptions", "Sequences taken out of the batch before their end.", self._preemptions, **labels)
        page.counter("drafted_tokens", "Guesses of a next token that were checked.", self._drafted, **labels)
        page.counter("accepted_tokens", "Drafted tokens that were right.", self._accepted, **labels)
        for tier, tokens in self._loaded.items():
            page.counter("kv_loaded_tokens", _LOADED, tokens, tier=tier, **labels)
        if welcome.max_image_tokens:
            page.counter("tower_runs", _TOWER_RUNS, self._tower_runs, **labels)
            page.counter("image_cache_hits", _IMAGE_HITS, self._image_hits, **labels)
            page.gauge("image_cache_usage_ratio", _IMAGE_USAGE, load.images.cache_usage, **labels)
        page.counter("busy_seconds", "Time in iterations. Its rate is the busy fraction.", self._seconds.sum, **labels)
        page.histogram("iteration_sequences", "Sequences in an iteration.", self._sequences, **labels)
        page.histogram("iteration_tokens", "Tokens computed in an iteration.", self._tokens, **labels)
        page.histogram("iteration_duration_seconds", "The time of an iteration.", self._seconds, **labels)
