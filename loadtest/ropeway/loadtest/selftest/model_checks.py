"""The whole engine, with its graphs, overlap, padding and preemption, against `reference`."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ropeway.kernels.check.batches import Span, ints, make_batch
from ropeway.kernels.interface import BLOCK_TOKENS, Batch
from ropeway.kernels.reference.backend import ReferenceKernels
from ropeway.loadtest.selftest.findings import Bench, Check
from ropeway.loadtest.selftest.kernel_checks import STYLES
from ropeway.loadtest.selftest.rig import engine_of, folder_of, requests_of, runner_of
from ropeway.worker.engine import Engine
from ropeway.worker.execution.cache_memory import plain_caches
from ropeway.worker.loading.weights import RandomWeights
from ropeway.worker.models.config import read_config
from ropeway.worker.models.decoder import Decoder
from ropeway.worker.scheduling.outputs import Logprobs
from ropeway.worker.scheduling.sequence import Key, Request

# Outputs must outgrow the room that admission leaves for them, or nothing is preempted.
_LENGTHS = [(150, 40), *((1 + 5 * number, 160 - 3 * number) for number in range(10))]
SQUEEZED = {"max_num_seqs": 12, "max_num_batched_tokens": 96, "kv_cache_tokens": 640}
_SWAPPING = {"preemption": "swap", "swap_tokens": 640}
# In log-probability. Random logits have a spread of 1, and a wrong kernel moves the likeliest by more than that.
TOLERANCE = {"cpu": 0.005, "cuda": 0.2}


@dataclass
class Run:
    answers: defaultdict[Key, list[tuple[int, Logprobs]]] = field(default_factory=lambda: defaultdict(list))
    scores: defaultdict[Key, list[float]] = field(default_factory=lambda: defaultdict(list))
    preemptions: int = 0
    cached_tokens: int = 0


def check_model(bench: Bench) -> Iterator[Check]:
    config, device = bench.scale.small_model, torch.device(bench.device)
    requests = requests_of(config, _LENGTHS, *({**style, "top_logprobs": 10} for style in STYLES))
    requests.append(replace(requests[0], key=Key(b"twin", 0)))
    for exact in (False, True) if device.type == "cuda" else (True,):
        mode, engine = (
            "exact" if exact else "fast",
            engine_of(bench, config, exact=exact, **SQUEEZED, **_SWAPPING if exact else {}),
        )
        compiles, waits = count_compiles(bench), count_waits(bench, engine)
        run = run_to_end(engine, requests)
        yield Check(f"kernels compiled after ready, {mode}", compiles())
        if device.type == "cuda":
            yield Check(f"launches that waited for the GPU, {mode}", len(waits))
        yield Check(f"preemption was exercised, {mode}", not run.preemptions)
        yield Check(f"the prefix cache was exercised, {mode}", not run.cached_tokens)
        yield Check(f"whole model, {mode}", largest_error(bench, config, requests, run.answers), TOLERANCE[device.type])

    alone = engine_of(
        bench, config, exact=True, cuda_graphs=False, max_num_seqs=1, kv_cache_tokens=640, prefix_cache=False
    )
    differing = [key for key, answer in run_to_end(alone, requests).answers.items() if answer != run.answers[key]]
    yield Check("exact answers are the same alone and squeezed together", len(differing))


def check_families(bench: Bench) -> Iterator[Check]:
    """In the default mode, with prompts in chunks, and prompts and outputs that pass the window."""
    device = torch.device(bench.device)
    for config in bench.scale.families:
        family, requests = config["model_type"], requests_of(config, [(150, 8), (1, 8), (30, 20)], {"top_logprobs": 10})
        engine = engine_of(bench, config, **SQUEEZED)
        compiles = count_compiles(bench)
        run = run_to_end(engine, requests)
        yield Check(f"kernels compiled after ready, {family}", compiles())
        error = largest_error(bench, config, requests, run.answers)
        yield Check(f"whole model, {family}", error, TOLERANCE[device.type])


def run_to_end(engine: Engine, requests: list[Request]) -> Run:
    run = Run()
    for request in requests:
        engine.scheduler.submit(request)
    while not engine.idle:
        if report := engine.step():
            run.preemptions += len(report.progress.preempted)
            run.cached_tokens += sum(tokens for _, tokens in report.progress.started)
            for scores in report.progress.scores:
                run.scores[scores.key] += scores.values.logprobs
            outputs = report.progress.outputs
            for key, token, logprobs in zip(outputs.keys, outputs.token_ids, outputs.logprobs, strict=True):
                assert logprobs is not None
                run.answers[key].append((token, logprobs))
    return run


def largest_error(
    bench: Bench, config: dict[str, Any], requests: list[Request], answers: dict[Key, list[tuple[int, Logprobs]]]
) -> float:
    weights = RandomWeights(torch.device(bench.device))
    reference = Decoder(read_config(folder_of(bench, config)), weights, ReferenceKernels())
    return float(torch.stack([answer_error(reference, request, answers[request.key]) for request in requests]).max())


def answer_error(
    reference: Decoder,
    request: Request,
    answer: list[tuple[int, Logprobs]],
    with_images: Callable[[Batch], Batch] = lambda batch: batch,
) -> Tensor:
    """The largest gap from the reference's log-probabilities after the same tokens."""
    if len(answer) != request.max_tokens:
        return torch.tensor(torch.inf)
    ids, cpu = [*request.prompt, *(token for token, _ in answer[:-1])], torch.device("cpu")
    blocks = -(-len(ids) // BLOCK_TOKENS)
    batch = make_batch(ints([list(range(blocks))], cpu), chunks=[Span(0, 0, len(ids))])
    batch = replace(batch, token_ids=ints(ids, cpu), sample_rows=ints(range(len(request.prompt) - 1, len(ids)), cpu))
    if len(ids) <= (reference.config.original_context or 0):
        batch = replace(batch, rotary_rows=batch.positions + reference.max_positions)
    caches = plain_caches(reference.config, reference.kernels, blocks)
    expected = reference.logits(reference.forward(with_images(batch), caches)).log_softmax(-1)
    reported = torch.tensor([[each.logprob, *each.top_logprobs] for _, each in answer])
    return (reported - expected.gather(1, torch.tensor([[token, *each.top_ids] for token, each in answer]))).abs().max()


def count_compiles(bench: Bench) -> Callable[[], int]:
    """From now on. A kernel loaded from the disk cache counts too."""
    if bench.device == "cpu":
        from ropeway.kernels.cpu.native import compiled

        before = compiled.cache_info().misses
        return lambda: compiled.cache_info().misses - before

    import triton

    seen: list[object] = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: seen.append(details)
    return lambda: len(seen)


def count_waits(bench: Bench, engine: Engine) -> list[object]:
    """Collects the arguments of the launches that made the host wait, which would undo the overlap."""
    waited: list[object] = []
    runner = runner_of(engine)

    def watch(name: str) -> None:
        launch = getattr(runner, name)

        def watched(argument: object) -> object:
            torch.cuda.set_sync_debug_mode("warn")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = launch(argument)
            torch.cuda.set_sync_debug_mode("default")
            waited.extend([argument] * any("called a synchronizing" in str(warning.message) for warning in caught))
            return result

        setattr(runner, name, watched)

    if bench.device != "cpu":
        watch("launch_forward")
        watch("launch_sampling")
    return waited
