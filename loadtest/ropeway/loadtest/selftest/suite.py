"""Runs each step in a process of its own, because a fault on a GPU ruins the process that it happens in."""

import faulthandler
import logging
import multiprocessing
import platform
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from ropeway.loadtest.selftest import (
    attention_speed,
    crowded_decodes,
    delta_net,
    encoders,
    engine_speed,
    format_checks,
    format_speed,
    graph_checks,
    images,
    kernel_checks,
    load_speed,
    lora_checks,
    mask_and_score_checks,
    model_checks,
    profiling,
    shared_prefixes,
    speculation,
    start_checks,
    swap,
    tiers,
    towers,
)
from ropeway.loadtest.selftest.findings import Bench, Finding
from ropeway.loadtest.selftest.scales import FULL, SMALL
from ropeway.worker import host
from ropeway.worker.startup.devices import resolve_device

Step = Callable[[Bench], Iterator[Finding]]

# The steps come in two parts, so that each part has a time limit that leaves room for a cold kernel cache.
PARTS: dict[str, dict[str, Step]] = {
    "correctness": {
        "rowwise": kernel_checks.check_rowwise,
        "linear": kernel_checks.check_linear,
        "attention": kernel_checks.check_attention,
        "crowd": crowded_decodes.check_crowded_decodes,
        "shared-prefixes": shared_prefixes.check_shared_prefixes,
        "far-blocks": kernel_checks.check_far_blocks,
        "sampler": kernel_checks.check_sampler,
        "model": model_checks.check_model,
        "graphs": graph_checks.check_graphs,
        "masks-and-scores": mask_and_score_checks.check_masks_and_scores,
        "speculation": speculation.check_speculation,
        "swap": swap.check_swap,
        "tiers": tiers.check_tiers,
        "eight-bit": kernel_checks.check_eight_bit,
        "int4-and-fp8": format_checks.check_int4_and_fp8,
        "fp4-and-uint8": format_checks.check_fp4_and_uint8,
        "experts": format_checks.check_experts,
        "lora": lora_checks.check_lora,
        "delta-net": delta_net.check_delta_net,
        "families": model_checks.check_families,
        "encoders": encoders.check_encoders,
        "towers": towers.check_towers,
        "images": images.check_images,
        "ranks": start_checks.check_two_ranks,
    },
    "speed": {
        "attention-speed": attention_speed.time_attention,
        "large-model": engine_speed.time_large_model,
        "small-model": engine_speed.time_small_model,
        "load": load_speed.time_under_load,
        "start": engine_speed.time_start,
        "kernel-check": start_checks.time_kernel_check,
        "host": engine_speed.time_host,
        "speculation-speed": speculation.time_speculation,
        "swap-speed": swap.time_swap,
        "int8-weights": engine_speed.time_int8_weights,
        "int4-and-fp8-speed": engine_speed.time_int4_and_fp8,
        "fp4-speed": format_speed.time_fp4,
        "lora-speed": lora_checks.time_lora,
        "delta-net-speed": delta_net.time_delta_net,
        "encoder-speed": encoders.time_encoder,
        "tower-speed": images.time_tower,
        "profile": profiling.write_profile,
    },
}
STEPS = {name: step for steps in PARTS.values() for name, step in steps.items()}


@dataclass(frozen=True)
class Ended:
    seconds: float
    failure: str | None  # Why the step did not reach its end.


class Suite:
    def __init__(self, device: str) -> None:
        self.device = resolve_device(device)
        self.scale = SMALL if self.device == "cpu" else FULL
        # Children fork from a process that has imported torch but never touched a GPU.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__, *["ropeway.kernels.cpu.backend"] * (self.device == "cpu")])

    def environment(self) -> dict[str, Any]:
        chip = platform.machine() if self.device == "cpu" else torch.cuda.get_device_name(self.device)
        installed = {package.name.lower(): package.version for package in metadata.distributions()}
        versions = {name: installed.get(name) for name in ("ropeway", "torch", "triton", "numba")}
        return {"device": self.device, "chip": chip, "scale": self.scale.name, "versions": versions}

    def run(
        self, steps: dict[str, Step], profile: Path, seconds: float, jobs: int = 1
    ) -> Iterator[tuple[str, Finding | Ended]]:
        """A step may take two thirds of the time that is left, so that one that hangs leaves some for the rest.

        Correctness steps mostly wait for the compiler, so `jobs` of them may run at once. Timed steps run alone.
        """
        deadline, last = time.monotonic() + seconds, list(steps)[-1]

        def findings(name: str) -> Iterator[tuple[str, Finding | Ended]]:
            allowed = (deadline - time.monotonic()) * (1 if name == last else 2 / 3)
            with tempfile.TemporaryDirectory() as scratch:
                bench = Bench(self.device, self.scale, Path(scratch), profile)
                yield from ((name, finding) for finding in self._isolated(steps[name], bench, allowed))

        together = [name for name in steps if jobs > 1 and name not in PARTS["speed"]]
        with ThreadPoolExecutor(jobs) as threads:
            yield from chain.from_iterable(threads.map(list, map(findings, together)))
        yield from chain.from_iterable(findings(name) for name in steps if name not in together)

    def _isolated(self, step: Step, bench: Bench, allowed: float) -> Iterator[Finding | Ended]:
        began, (ours, theirs) = time.monotonic(), self._context.Pipe(duplex=False)
        process = self._context.Process(target=_work, args=(step, bench, theirs, allowed))
        process.start()
        theirs.close()
        failure: str | None = f"it was stopped after {allowed:.0f} s"
        try:
            while ours.poll(max(0, began + allowed - time.monotonic())):
                if not isinstance(message := ours.recv(), Finding):
                    failure = message
                    break
                yield message
        except EOFError:
            process.join()
            failure = f"its process ended with status {process.exitcode}"
        finally:
            process.kill()
            process.join()
        yield Ended(time.monotonic() - began, failure)


def _work(step: Step, bench: Bench, pipe: Connection, allowed: float) -> None:
    """Sends each finding, then None or the traceback."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(0.1, allowed - 2))  # Says where it hung, just before it is stopped.
    logging.basicConfig(format="        %(message)s")
    logging.getLogger("ropeway").setLevel(logging.INFO)
    try:
        torch.manual_seed(0)
        torch.set_num_threads(host.cores())  # torch would count the machine's cores, and not the container's share.
        for finding in step(bench):
            pipe.send(finding)
    except Exception:
        pipe.send(traceback.format_exc())
    else:
        pipe.send(None)
