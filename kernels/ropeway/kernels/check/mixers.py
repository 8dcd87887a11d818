"""Cases for the kernels that pass information between tokens: attention, and the two of Gated DeltaNet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ropeway.kernels.check.batches import Span, ints, make_batch, poisoned_cache, with_images
from ropeway.kernels.check.case import Bench, Case, Function, Strides, on_grid, worst
from ropeway.kernels.check.rowwise import synthetic_norm
from ropeway.kernels.interface import BLOCK_TOKENS, AttentionOptions, Batch, Decay, KVCache, RecurrentState

# On a GPU, the splits of a decode wrap around after 4,096 keys. A CPU's have 256 keys each.
_GPU_CONTEXT, _CPU_CONTEXT = 4400, 600
_GPU_CHUNK, _CPU_CHUNK = 150, 21  # Each makes several tiles, of which the last is part full.
_DRAFTED_ROWS = 7  # With three query heads for each KV head or more, they make several tiles.
_PREFIX_STEP = 256  # Every back end can share a prefix whose length is a multiple of this.
_FEWEST_SHARERS = 3


def self_attention(
    bench: Bench,
    strides: Strides,
    like: KVCache,
    options: AttentionOptions,
    two_tables: bool,
    drafts: bool,
    sees_ahead: bool,
) -> Iterator[Case]:
    """A batch with prefill, and then one of decodes alone, for which a GPU has another kernel.

    With `two_tables`, the odd slots rotate by a second rotary table, which follows the first. With `drafts`, another
    batch computes the ends of the sequences again, as decodes of several rows, and a chunk follows them.
    If the context has room, two more batches have decodes that share most of the first sequence's blocks. With
    `sees_ahead`, the first batch comes again with an image in each chunk. If the layer stores nothing, one that does
    comes before it in every batch.
    """
    _, kv_heads, _, head_dim = like.keys.shape
    context = max(4, min(bench.context, _GPU_CONTEXT if bench.on_gpu else _CPU_CONTEXT))
    chunk = max(1, min(bench.tokens, context // 3, _GPU_CHUNK if bench.on_gpu else _CPU_CHUNK))
    history = [Span(0, 0, context - 2), Span(1, 0, context - 1 - chunk)]
    mixed = [Span(0, context - 2, context - 1)], [Span(1, context - 1 - chunk, context - 1), Span(2, 0, chunk)]
    decodes = [Span(1, context - 1, context), Span(3, 0, 1), Span(2, chunk, chunk + 1), Span(0, context - 1, context)]

    per_slot = -(-context // BLOCK_TOKENS)
    tables = ints(reversed(range(4 * per_slot)), bench.device).view(per_slot, 4).T.contiguous()
    blocks, prefix = tables.numel(), (context - 4) // _PREFIX_STEP * _PREFIX_STEP
    sharers = range(4, 4 + _count_sharers(bench, kv_heads)) if prefix else range(0)
    shared_tables = tables[:1].repeat(len(sharers), 1)
    shared_tables[:, prefix // BLOCK_TOKENS] = ints(range(blocks, blocks + len(sharers)), bench.device)
    tables, blocks = torch.cat([tables, shared_tables]), blocks + len(sharers)
    batches = [make_batch(tables, chunks=history), make_batch(tables, *mixed), make_batch(tables, decodes)]
    if sees_ahead:
        images = Span(1, context - 1 - chunk * 2 // 3, context - 1), Span(2, chunk // 8, chunk * 7 // 8)
        batches.append(with_images(batches[1], images))
    if drafts:
        drafted = [Span(0, max(0, context - _DRAFTED_ROWS), context), Span(3, 1, 2), Span(1, context - 2, context)]
        batches.append(make_batch(tables, drafted, [Span(2, 0, chunk)]))
    if sharers:
        batches.append(make_batch(tables, [*(Span(slot, prefix, prefix + 1) for slot in sharers), decodes[-1]]))
        next_rows = [Span(slot, prefix + 1, prefix + 2 + drafts * (slot % 2)) for slot in sharers]
        batches.append(make_batch(tables, next_rows, [Span(3, 0, 1)]))
    if two_tables:
        batches = [replace(batch, rotary_rows=batch.positions + batch.slots % 2 * context) for batch in batches]
    width = strides.width if options.stores else strides.width + 2 * kv_heads * head_dim
    rows = [bench.noise(len(batch.slots), width) for batch in batches]
    for qkv in rows:  # Values that tie between two levels of an 8-bit cache could be rounded either way.
        values = qkv[:, -kv_heads * head_dim :].unflatten(1, (kv_heads, head_dim))
        rounded = on_grid(values, "fp8" if bench.kernels.kv_dtype == torch.float8_e4m3fn else None)
        values.copy_(rounded.copysign(values))  # A peak of one sign would outweigh the mean of thousands of values.
    rotary = bench.rotary(context * (1 + two_tables), head_dim)
    options = _synthetic_options(bench, options, context)
    storing = replace(options, stores=True)

    def step(function: Function, qkv: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        if not options.stores:
            function(qkv.to(strides.dtype, copy=True), rotary, cache, batch, storing)
        out: Tensor = function(strides.copy_of(qkv[:, : strides.width]), rotary, cache, batch, options)
        return out

    def run(function: Function) -> list[Tensor]:
        own_cache = poisoned_cache(bench.kernels, blocks, kv_heads, head_dim)
        steps = zip(rows, batches, strict=True)
        return [step(function, qkv, own_cache, batch) for qkv, batch in steps]

    def error(outs: Sequence[Tensor]) -> Tensor:
        """The history is only stored, since attending to all of it would take the reference gigabytes."""
        reference = bench.reference
        own_cache = poisoned_cache(reference, blocks, kv_heads, head_dim)
        reference.rope_and_store(rows[0], rotary, own_cache, batches[0], storing)
        steps = zip(rows[1:], batches[1:], strict=True)
        expected = [reference.self_attention(qkv, rotary, own_cache, batch, storing) for qkv, batch in steps]
        return worst(*map(bench.error, outs[1:], expected))

    yield Case(f"a context of {context} tokens", run, error)


def _synthetic_options(bench: Bench, options: AttentionOptions, context: int) -> AttentionOptions:
    """Return options of the same kind, whose every value changes the result by more than the tolerance."""
    if norms := options.norms:
        options = replace(options, norms=(synthetic_norm(bench, norms[0]), synthetic_norm(bench, norms[1])))
    if options.sinks is not None:  # They weigh as much as one key, or up to thousands, and lose nothing in 16 bits.
        options = replace(options, sinks=torch.linspace(0, 8, len(options.sinks), device=bench.device).round())
    if options.query_scales is not None:
        options = replace(options, query_scales=1 + bench.noise(context) / 8)
    return options


def _count_sharers(bench: Bench, kv_heads: int) -> int:
    """A GPU shares a prefix only among enough decodes to fill it."""
    if bench.device.type != "cuda":
        return _FEWEST_SHARERS
    multiprocessors: int = torch.cuda.get_device_properties(bench.device).multi_processor_count
    return max(_FEWEST_SHARERS, 2 * multiprocessors // kv_heads)


def convolve(bench: Bench, strides: Strides, taps: int, like: RecurrentState, drafts: bool) -> Iterator[Case]:
    weight = bench.noise(taps, strides.width)

    def step(function: Function, inputs: Sequence[Tensor], state: RecurrentState, batch: Batch) -> Tensor:
        out: Tensor = function(inputs[0], weight, state, batch)
        return out

    return _recurrent(bench, "convolve", [strides], like, drafts, step)


def delta_rule(bench: Bench, strides: Strides, gates: Strides, like: RecurrentState, drafts: bool) -> Iterator[Case]:
    """The heads' memories last from a few tokens to hundreds, so a tile's result depends on the tiles before."""
    heads = like.memories.shape[1]
    decay = Decay(torch.logspace(-2.5, -0.5, heads).to(bench.device), bench.noise(heads))

    def step(function: Function, inputs: Sequence[Tensor], state: RecurrentState, batch: Batch) -> Tensor:
        out: Tensor = function(*inputs, decay, state, batch)
        return out

    return _recurrent(bench, "delta_rule", [strides, gates], like, drafts, step)


def _recurrent(
    bench: Bench,
    method: str,
    strides: Sequence[Strides],
    like: RecurrentState,
    drafts: bool,
    step: Callable[[Function, Sequence[Tensor], RecurrentState, Batch], Tensor],
) -> Iterator[Case]:
    """Each batch reads the state that the one before has left. Unwritten state is NaN."""
    chunk = min(bench.tokens, _GPU_CHUNK if bench.on_gpu else _CPU_CHUNK)
    tables = ints([[0]] * 2, bench.device)
    batches = [
        make_batch(tables, chunks=[Span(1, 0, 2), Span(0, 0, 1)]),
        make_batch(tables, [Span(0, 1, 2)], [Span(1, 2, 2 + chunk)]),
        make_batch(tables, [Span(1, 2 + chunk, 3 + chunk), Span(0, 2, 3)]),
    ]
    if drafts:  # Five follow position 3, of which two are accepted and replayed.
        batches += [
            make_batch(tables, [Span(0, 3, 9)], [Span(1, 3 + chunk, 5 + chunk)]),
            replace(make_batch(tables, [Span(0, 4, 6)]), drafts=False),
            make_batch(tables, [Span(1, 5 + chunk, 6 + chunk), Span(0, 6, 7)]),
        ]
    inputs = [[each.copy_of(bench.noise(len(batch.slots), each.width)) for each in strides] for batch in batches]

    def run(function: Function, convert: Callable[[Tensor], Tensor] = lambda x: x) -> list[Tensor]:
        state = RecurrentState(_poisoned_like(like.inputs, len(tables)), _poisoned_like(like.memories, len(tables)))
        steps = zip(inputs, batches, strict=True)
        return [step(function, [*map(convert, own)], state, batch) for own, batch in steps]

    def error(outs: Sequence[Tensor]) -> Tensor:
        return bench.error(torch.cat(list(outs)), torch.cat(run(getattr(bench.reference, method), Tensor.float)))

    yield Case(f"{chunk} tokens", run, error)


def _poisoned_like(state: Tensor, slots: int) -> Tensor:
    """Its rows are aligned as those of `state` are. They lie closer, since they have no other layers between them."""
    strides = Strides.of(state.flatten(1))
    strides = strides._replace(stride=strides.width + (strides.stride - strides.width) % 16)
    return strides.copy_of(state.new_full((slots, strides.width), torch.nan)).view(slots, *state.shape[1:])
