"""Starts a worker's ranks on threads, and serves requests that arrive at random times."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import count
from multiprocessing import Pipe

import torch
from fake_model import History
from model_oracle import drafting_engine
from thread_ranks import on_ranks

from ropeway.worker.grammars.masks import GrammarMasks, grammar_threads
from ropeway.worker.parallel.steps import BroadcastingRunner, Leader, follow
from ropeway.worker.scheduling.cache.windowed import WindowManager
from ropeway.worker.scheduling.transfers import FinishedTransfers
from ropeway.worker.settings import WorkerSettings
from ropeway.worker.startup.preparation import prepare
from ropeway.worker.startup.start import drafter_of
from ropeway.worker.startup.tier_setup import start_mover


@contextmanager
def started(folder, size, depth, flags, drafter=None):
    """Prepare each rank as the server does, on a thread. Yield rank 0's engine, and its adapter."""
    settings = WorkerSettings("cpu", 1, kernel_check=False, lora=(f"a={folder}/adapter",), **flags)
    pipes, ready = [Pipe() for _ in range(size - 1)], Future()
    finished = FinishedTransfers(size)

    def run(ranks):
        prepared = prepare(folder, settings, ranks)
        start_mover(prepared, finished.add)
        if ranks.rank == 0:
            ready.set_result(prepared)
            return
        with suppress(EOFError, OSError):
            follow(prepared.runner, Leader(pipes[ranks.rank - 1][1]), torch.float16)

    ended = ThreadPoolExecutor(1).submit(on_ranks, size, run)
    try:
        wait([ready, ended], return_when=FIRST_COMPLETED)
        prepared = ready.result() if ready.done() else ended.result()
        [loaded] = prepared.adapters.catalog.adapters.values()
        prepared.runner.adapters.weights[loaded.digest] = loaded.parts
        runner = BroadcastingRunner(prepared.runner, [ours for ours, _ in pipes])
        masks = GrammarMasks(grammar_threads())
        with closing(masks.threads):
            clock = count(step=0.02).__next__  # Free steps would go on to no purpose.
            drafter = drafter or drafter_of(prepared, runner, clock)
            yield drafting_engine(prepared, runner, drafter, depth, masks, finished), loaded.adapter
    finally:
        for ours, _ in pipes:
            ours.close()
        ended.result()


def serve(engine, pipeline, requests, draw, history=None):
    """Send the requests in a random order, at random times. Return the history, and the most blocks of any window."""
    history, held = history or History(), 0
    scheduler = engine.scheduler
    windows = [each for each in scheduler._cache._managers if isinstance(each, WindowManager)]
    arrivals = draw.sample(requests, len(requests))
    while arrivals or not engine.idle:
        if arrivals and draw.random() < 0.5:
            request, grammar = arrivals.pop()
            if grammar:
                engine.masks.add(request.key, pipeline.matcher(structured_output=grammar))
            scheduler.submit(replace(request, scheduling=replace(request.scheduling, priority=len(arrivals) < 2)))
        history.step(engine)
        if not engine.idle:
            time.sleep(min(engine.seconds_until_ready(), 0.001))  # The tiers' threads need the GIL.
        running = scheduler._running.values()
        held = max([held, *(len(each._visible_blocks(sequence)) for each in windows for sequence in running)])
    return history, held
