"""Converts between the link's protobuf messages and the engine's data. The simulator uses it too."""

from collections import defaultdict

from ropeway.fairness.queue import SchedulingInfo
from ropeway.protos import link_pb2
from ropeway.worker.engine import Engine, Report
from ropeway.worker.scheduling.cache.holdings import Holdings, TierChanges
from ropeway.worker.scheduling.images.scheduler import ImageScheduler
from ropeway.worker.scheduling.limits import Limits
from ropeway.worker.scheduling.outputs import Outputs, Scores
from ropeway.worker.scheduling.sequence import Key, Pooling, Request, Sampling, Scoring


def decode_request(router: bytes, submit: link_pb2.Submit, vocab_size: int, now: float) -> Request:
    """Build the request that a Submit describes. Nothing is checked here; `validation.py` does that."""
    pooling = _decode_pooling(submit.pooling) if submit.HasField("pooling") else None
    sampling = Sampling(
        vocab_size=vocab_size if pooling else min(submit.vocab_size, vocab_size),
        seed=submit.seed,
        temperature=submit.temperature,
        top_p=submit.top_p,
        top_k=submit.top_k,
        min_p=submit.min_p,
        repetition_penalty=submit.repetition_penalty,
        presence_penalty=submit.presence_penalty,
        frequency_penalty=submit.frequency_penalty,
        logit_bias=dict(submit.logit_bias),
        top_logprobs=submit.top_logprobs if submit.HasField("top_logprobs") else None,
        masked=submit.HasField("grammar"),
    )
    scheduling = SchedulingInfo(
        tenant=submit.tenant,
        weight=submit.weight,
        priority=submit.priority,
        since=now - submit.waited_seconds,
        cache_group=submit.cache_group,
    )
    scoring = Scoring(submit.scoring.start, submit.scoring.top_logprobs) if submit.HasField("scoring") else None
    return Request(
        key=Key(router, submit.id),
        prompt=tuple(submit.prompt),
        max_tokens=submit.max_tokens,
        sampling=sampling,
        output=tuple(submit.output),
        min_tokens=submit.min_tokens,
        stop_token_ids=frozenset(submit.stop_token_ids),
        scheduling=scheduling,
        scoring=scoring,
        speculate=submit.speculate,
        pooling=pooling,
    )


def _decode_pooling(pooling: link_pb2.Pooling) -> Pooling:
    return Pooling(tuple(pooling.lengths), tuple(pooling.first_segments), pooling.unpooled_tokens)


def encode_welcome(instance: str, limits: Limits, max_context_tokens: int) -> link_pb2.Welcome:
    """Build a Welcome with the worker's limits. The caller adds what it knows of the model."""
    return link_pb2.Welcome(
        protocol=link_pb2.PROTOCOL_VERSION,
        instance=instance,
        max_context_tokens=max_context_tokens,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=limits.token_budget,
        kv_cache_tokens=limits.pool_tokens,
        block_tokens=limits.block_tokens,
        original_context_tokens=limits.original_context.tokens if limits.original_context else 0,
        max_loras=limits.max_loras,
        max_image_tokens=limits.images.max_image_tokens if limits.images else 0,
    )


def write_holdings(welcome: link_pb2.Welcome, holdings: Holdings | None) -> None:
    """Add all that the worker holds, if it has a prefix cache."""
    if holdings:
        welcome.kv_folder = holdings.folder
        welcome.holdings.CopyFrom(_encode_tiers(holdings.everything()))


def take_holdings_changes(holdings: Holdings | None) -> link_pb2.Holdings | None:
    """Return what has changed since the last call, if anything has. Every router must be sent it."""
    return _encode_tiers(holdings.take_changes()) if holdings and holdings.has_changes else None


def _encode_tiers(tiers: list[TierChanges]) -> link_pb2.Holdings:
    message = link_pb2.Holdings()
    for added, removed in tiers:
        message.tiers.add(added=added, removed=removed)
    return message


def write_load(message: link_pb2.Load, engine: Engine) -> None:
    """Fill in the part of a load report that placement reads."""
    load = engine.scheduler.load()
    message.running = load.running
    message.waiting = load.waiting
    message.queued_tokens = load.queued_tokens
    message.kv_usage = load.kv_usage


def write_image_totals(message: link_pb2.ImageTotals, images: ImageScheduler) -> None:
    message.encoded = images.encoded
    message.cache_hits = images.cache_hits
    message.cache_usage = images.cache.usage


def encode_iterations(report: Report | None) -> defaultdict[bytes, link_pb2.Iteration]:
    """Build an Iteration for each router, with the progress of its own requests. Any other router gets an empty one."""
    iterations: defaultdict[bytes, link_pb2.Iteration] = defaultdict(link_pb2.Iteration)
    if report is None:
        return iterations
    progress = report.progress

    entries_by_router: defaultdict[bytes, list[int]] = defaultdict(list)
    for entry, key in enumerate(progress.outputs.keys):
        entries_by_router[key.router].append(entry)
    for router, entries in entries_by_router.items():
        _write_outputs(iterations[router], progress.outputs, entries)
    for key, cached_tokens in progress.started:
        iterations[key.router].started.append(key.id)
        iterations[key.router].cached_tokens.append(cached_tokens)
    for key in progress.preempted:
        iterations[key.router].preempted.append(key.id)
    for scores in progress.scores:
        _write_scores(iterations[scores.key.router], scores)
    for vectors in progress.vectors:
        iterations[vectors.key.router].vectors.add(id=vectors.key.id, indexes=vectors.indexes, values=vectors.values)
    for iteration in iterations.values():
        iteration.seconds = report.committed_at - report.launched_at
    return iterations


def _write_scores(iteration: link_pb2.Iteration, scores: Scores) -> None:
    message = iteration.scores.add(id=scores.key.id, start=scores.start)
    message.logprobs.extend(scores.values.logprobs)
    message.top_ids.extend(scores.values.top_ids)
    message.top_logprobs.extend(scores.values.top_logprobs)


def _write_outputs(iteration: link_pb2.Iteration, outputs: Outputs, entries: list[int]) -> None:
    """Copy these entries of the outputs' columns into a frame."""
    iteration.ids.extend([outputs.keys[entry].id for entry in entries])
    iteration.indexes.extend([outputs.indexes[entry] for entry in entries])
    iteration.tokens.extend([outputs.token_ids[entry] for entry in entries])
    if not any(outputs.logprobs):
        return
    for place, entry in enumerate(entries):
        logprobs = outputs.logprobs[entry]
        if logprobs is not None:
            message = iteration.logprobs[place]
            message.logprob = logprobs.logprob
            message.top_ids.extend(logprobs.top_ids)
            message.top_logprobs.extend(logprobs.top_logprobs)
