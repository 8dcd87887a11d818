"""Works out how much of a request's prefill each worker would save, from the blocks that it holds."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ropeway.protos import link_pb2
from ropeway.protos.block_hashes import chained_hashes, root_hash, shortened
from ropeway.protos.images import image_runs
from ropeway.router.workers.held_blocks import Hashing, Hit, Probes
from ropeway.router.workers.worker_load import WorkerLoad

_MAX_HASHED_TOKENS = 1 << 17  # This bounds the time for which one prompt holds the event loop.
_RUN_DIVISOR = 32  # A run of blocks that has one probe is a 32nd as long as the prefix before it.
# The share of a token's prefill that a hit in each slower tier saves, since its block must be copied.
_HOST_SAVING = 0.9
_DISK_SAVING = 0.5


class Affinity:
    """A request's prefill as placement sees it. It is hashed only once there are workers to choose between."""

    def __init__(
        self, submit: link_pb2.Submit, output: Sequence[int], cache_scope: str, fleet: Sequence[WorkerLoad]
    ) -> None:
        self.tokens = len(submit.prompt) + len(output)
        self.adapter = submit.adapter
        self.fleet = fleet  # The workers that it could use when it began to wait.
        self.skips = 0  # How many later requests of its tenant have gone before it.
        self.preferred_workers: frozenset[WorkerLoad] = frozenset()  # Those that were last found worth a wait.
        self._submit = submit
        self._output = output  # The stream's own list, which grows.
        self._cache_scope = cache_scope
        self._probes: dict[Hashing | None, Probes] = {None: {}}

    def after_move(self) -> "Affinity":
        """Return that of the request with its output so far. It has no fleet, and so waits for no worker."""
        return Affinity(self._submit, self._output, self._cache_scope, fleet=())

    def savings(self, workers: Iterable[WorkerLoad]) -> dict[WorkerLoad, float]:
        """Return the tokens of prefill that each of these workers, and each of its fleet, would save."""
        hits = {each: each.blocks.hit(self._probes_for(each.blocks.hashing)) for each in {*self.fleet, *workers}}
        in_folder: Counter[str] = Counter()  # What any worker has found in a folder, all that share it can load.
        for worker, hit in hits.items():
            if folder := worker.blocks.folder:
                in_folder[folder] = max(in_folder[folder], hit.disk)
        return {worker: _saving(hit, in_folder[worker.blocks.folder]) for worker, hit in hits.items()}

    def probes_at(self, worker: WorkerLoad) -> Probes:
        """Return the probes with which a worker was searched, or none if it never was."""
        return self._probes.get(worker.blocks.hashing, {})

    def _probes_for(self, hashing: Hashing | None) -> Probes:
        if hashing is not None and hashing not in self._probes:
            # A token whose logits are needed must be computed.
            skippable = (self._submit.scoring.start or self.tokens) - 1
            length = min(skippable, _MAX_HASHED_TOKENS)
            tokens = self._submit.prompt[:length]
            tokens += self._output[: length - len(tokens)]
            root = root_hash(self._cache_scope, self.adapter, self.tokens <= hashing.original_context_tokens)
            hashes = chained_hashes(root, tokens, hashing.block_tokens, image_runs(self._submit.images))
            self._probes[hashing] = _probes_among(hashes, hashing.block_tokens)
        return self._probes[hashing]


def _probes_among(hashes: list[bytes], block_tokens: int) -> Probes:
    """Choose the lowest hash of each run of blocks, since a worker's sample has that one if it has any of the run.

    Runs begin at the same places in every prompt, so prompts with a common prefix have its probes in common.
    """
    probes = {}
    start = 0
    while start < len(hashes):
        end = start + 1 + start // _RUN_DIVISOR
        lowest = min(hashes[start:end])
        probes[shortened(lowest)] = (hashes.index(lowest, start) + 1) * block_tokens
        start = end
    return probes


def _saving(hit: Hit, in_shared_folder: int) -> float:
    from_host = max(0, hit.host - hit.device)
    from_disk = max(0, max(hit.disk, in_shared_folder) - hit.device - from_host)
    return hit.device + _HOST_SAVING * from_host + _DISK_SAVING * from_disk
