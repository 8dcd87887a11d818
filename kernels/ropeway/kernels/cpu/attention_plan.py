"""Divides one launch of attention into tasks. A recorded step cannot depend on positions, so this is a kernel too.

Keys are cut into splits at fixed positions. A run is some tokens that read the same blocks in one split, and so go
through the tiles together. A job is the runs that one thread does for one KV head. It is either all the runs of a few
tokens, or, where that would leave threads idle, a single run, whose partial results a later launch merges.
"""

from ropeway.kernels.cpu.native import Pointer, as_ints, inline
from ropeway.kernels.interface import BLOCK_TOKENS

SPLIT_BLOCKS = 16
SPLIT = SPLIT_BLOCKS * BLOCK_TOKENS
_JOBS_PER_THREAD = 8  # No undivided job takes more than this part of a thread's share.
_READ_COST = 12  # Reading a key from memory takes about as long as using it for this many queries.

# A plan is four tables of int32. Its tokens are numbered in their sorted order.
ROW, FIRST_SPLIT, END_SPLIT = range(3)  # A token: its row in the batch, and its splits.
PARTIALS, PARTIAL_STRIDE = 3, 4  # Where its first partial result is, and how far on each next one is.
FIRST_KEY, END_KEY = 5, 6  # The positions that it sees.
FIRST, END = range(2)  # A run and a job both start with their range of tokens.
RUN_SPLIT, RUN_BLOCKS = 2, 3  # A run: its split, and the end of the blocks that it reads there.
FIRST_RUN, END_RUN = 2, 3  # A job.
WORDS = 7  # In each of those records. The last table has each task's first job, counted once for each KV head.
UNDIVIDED = -1  # In place of a token's first partial.
ALL_ROWS = -1  # In place of the number of rows whose results are wanted.

BlockTables = tuple[Pointer, Pointer, int]  # Each row's slot, each slot's table, and their stride.
Paging = tuple[BlockTables, Pointer, Pointer, int]  # Then each row's position, the last that it sees, and the window.


def plan_words(tokens: int, most_runs: int, tasks: int) -> int:
    return WORDS * (tokens + 2 * most_runs) + tasks + 1


@inline
def tables_of(plan: Pointer, tokens: int, most_runs: int) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Return the plan's tokens, runs, jobs and tasks."""
    runs = plan + WORDS * tokens
    return plan, runs, runs + WORDS * most_runs, runs + 2 * WORDS * most_runs


@inline
def blocks_of(block_tables: BlockTables, row: int, split: int) -> Pointer:
    slots, tables, table_stride = block_tables
    return tables + slots[row] * table_stride + split * SPLIT_BLOCKS


@inline
def _whole_splits(paging: Paging, row: int) -> tuple[int, int]:
    """Return the range of the splits in which a token sees every key. Only those can be shared."""
    _, positions, _, window = paging
    return -(-max(0, positions[row] + 1 - window) // SPLIT), (positions[row] + 1) // SPLIT


@inline
def _read_together(paging: Paging, row: int, other: int, split: int) -> bool:
    slots = paging[0][0]
    if slots[row] == slots[other]:
        return True
    first, end = _whole_splits(paging, row)
    other_first, other_end = _whole_splits(paging, other)
    if not max(first, other_first) <= split < min(end, other_end):
        return False
    blocks, other_blocks = blocks_of(paging[0], row, split), blocks_of(paging[0], other, split)
    differences = 0
    for i in range(SPLIT_BLOCKS):
        differences |= blocks[i] ^ other_blocks[i]
    return differences == 0


@inline
def _precedes(paging: Paging, row: int, other: int) -> bool:
    """Compare sequences by the last block of each split, as words are compared by their letters."""
    first, end = _whole_splits(paging, row)
    other_first, other_end = _whole_splits(paging, other)
    for split in range(max(first, other_first), min(end, other_end)):
        block = blocks_of(paging[0], row, split)[SPLIT_BLOCKS - 1]
        other_block = blocks_of(paging[0], other, split)[SPLIT_BLOCKS - 1]
        if block != other_block:
            return block < other_block  # type: ignore[no-any-return]
    return end < other_end


@inline
def _sort_sequences(order: Pointer, paging: Paging, starts: Pointer, sequences: int) -> None:
    """List the sequences so that those with a common prefix are neighbours."""
    for sequence in range(sequences):
        low, high = 0, sequence
        while low < high:
            middle = (low + high) // 2
            if _precedes(paging, starts[sequence], starts[order[middle]]):
                high = middle
            else:
                low = middle + 1
        for i in range(sequence, low, -1):
            order[i] = order[i - 1]
        order[low] = sequence


@inline
def _list_tokens(
    tokens: Pointer, order: Pointer, paging: Paging, starts: Pointer, sequences: int, wanted: Pointer
) -> int:
    """Write the records of the wanted tokens, in their sequences' order. Return their number."""
    _, positions, last_seen, window = paging
    count = 0
    for i in range(sequences):
        for row in range(starts[order[i]], starts[order[i] + 1]):
            if wanted[row]:
                token = tokens + count * WORDS
                token[ROW] = row
                token[FIRST_KEY], token[END_KEY] = max(0, positions[row] + 1 - window), last_seen[row] + 1
                token[FIRST_SPLIT], token[END_SPLIT] = token[FIRST_KEY] // SPLIT, last_seen[row] // SPLIT + 1
                count += 1
    return count


@inline
def _end_of_sharing(tokens: Pointer, paging: Paging, first: int, limit: int) -> int:
    """Return the end of the tokens, from `first` on, that each share a split with the one before."""
    for end in range(first + 1, limit):
        row, previous = tokens[end * WORDS + ROW], tokens[(end - 1) * WORDS + ROW]
        split = max(_whole_splits(paging, row)[0], _whole_splits(paging, previous)[0])
        if not _read_together(paging, row, previous, split):
            return end
    return limit


@inline
def _splits_seen(tokens: Pointer, first: int, end: int) -> int:
    count = 0
    for i in range(first, end):
        count += tokens[i * WORDS + END_SPLIT] - tokens[i * WORDS + FIRST_SPLIT]
    return count


@inline
def _split_range(tokens: Pointer, first: int, end: int) -> tuple[int, int]:
    first_split, end_split = tokens[first * WORDS + FIRST_SPLIT], 0
    for i in range(first, end):
        first_split = min(first_split, tokens[i * WORDS + FIRST_SPLIT])
        end_split = max(end_split, tokens[i * WORDS + END_SPLIT])
    return first_split, end_split


@inline
def partial_of(token: Pointer, split: int, kv_head: int, kv_heads: int) -> int:
    """Return the number of a partial result, which has a state for each query of a group. A run's are adjacent."""
    steps = (split - token[FIRST_SPLIT]) * kv_heads + kv_head
    return token[PARTIALS] + steps * token[PARTIAL_STRIDE]  # type: ignore[no-any-return]


@inline
def _add_runs(
    runs: Pointer, count: int, tokens: Pointer, paging: Paging, first: int, end: int, first_split: int, end_split: int
) -> int:
    """Append the runs of some tokens, in the order of their splits. Return the new number of runs."""
    run = runs
    for split in range(first_split, end_split):
        previous = -1
        for i in range(first, end):
            token = tokens + i * WORDS
            if not token[FIRST_SPLIT] <= split < token[END_SPLIT]:
                previous = -1
                continue
            if previous < 0 or not _read_together(paging, token[ROW], previous, split):
                run = runs + count * WORDS
                run[FIRST], run[RUN_SPLIT], run[RUN_BLOCKS] = i, split, 0
                count += 1
            blocks = (token[END_KEY] - 1) // BLOCK_TOKENS + 1 - split * SPLIT_BLOCKS
            run[END], run[RUN_BLOCKS] = i + 1, max(run[RUN_BLOCKS], min(blocks, SPLIT_BLOCKS))
            previous = token[ROW]
    return count


@inline
def _cost(runs: Pointer, first: int, end: int, group: int) -> int:
    cost = 0
    for i in range(first, end):
        run = runs + i * WORDS
        cost += run[RUN_BLOCKS] * max(_READ_COST, (run[END] - run[FIRST]) * group)
    return cost


@inline
def _deal(
    tasks: Pointer, task_count: int, jobs: Pointer, job_count: int, runs: Pointer, kv_heads: int, group: int
) -> None:
    """Give each task adjacent jobs of about the same total cost. A job's heads are adjacent, as they are in memory."""
    total = kv_heads * _cost(runs, 0, jobs[(job_count - 1) * WORDS + END_RUN], group) if job_count else 0
    task = dealt = 0
    for job in range(job_count):
        cost = _cost(runs, jobs[job * WORDS + FIRST_RUN], jobs[job * WORDS + END_RUN], group)
        for kv_head in range(kv_heads):
            while task * total <= dealt * task_count:
                tasks[task] = job * kv_heads + kv_head
                task += 1
            dealt += cost
    for rest in range(task, task_count + 1):
        tasks[rest] = job_count * kv_heads


def plan_attention(
    task: int,
    scratch: Pointer,
    plan: Pointer,
    rows: int,
    most_runs: int,
    task_count: int,
    threads: int,
    job_tokens: int,
    most_partials: int,
    kv_heads: int,
    group: int,
    wanted_rows: Pointer,
    wanted_count: int,
    counts: Pointer,
    starts: Pointer,
    positions: Pointer,
    last_seen: Pointer,
    slots: Pointer,
    tables: Pointer,
    table_stride: int,
    window: int,
) -> None:
    tokens, runs, jobs, tasks = tables_of(plan, rows, most_runs)
    paging, sequences = ((slots, tables, table_stride), positions, last_seen, window), counts[0] + counts[1]
    order, wanted = as_ints(scratch), as_ints(scratch + rows)
    for i in range(rows):
        wanted[i] = wanted_count == ALL_ROWS
        tokens[i * WORDS + PARTIALS] = UNDIVIDED
    for i in range(wanted_count):
        wanted[wanted_rows[i]] = True
    _sort_sequences(order, paging, starts, sequences)
    token_count = _list_tokens(tokens, order, paging, starts, sequences, wanted)

    all_work = _splits_seen(tokens, 0, token_count) * kv_heads
    first = run_count = job_count = partials = 0
    while first < token_count:
        end = _end_of_sharing(tokens, paging, first, min(first + job_tokens, token_count))
        first_run, work = run_count, _splits_seen(tokens, first, end)
        first_split, end_split = _split_range(tokens, first, end)
        run_count = _add_runs(runs, run_count, tokens, paging, first, end, first_split, end_split)
        too_long = run_count - first_run > 1 and work * _JOBS_PER_THREAD * threads > all_work
        per_split = (end - first) * kv_heads
        if too_long and partials + (end_split - first_split) * per_split <= most_partials:
            for i in range(first, end):
                token = tokens + i * WORDS
                token[PARTIALS] = partials + (token[FIRST_SPLIT] - first_split) * per_split + i - first
                token[PARTIAL_STRIDE] = end - first
            partials += (end_split - first_split) * per_split
            for i in range(first_run, run_count):
                job, run = jobs + job_count * WORDS, runs + i * WORDS
                job[FIRST], job[END], job[FIRST_RUN], job[END_RUN] = run[FIRST], run[END], i, i + 1
                job_count += 1
        else:
            job = jobs + job_count * WORDS
            job[FIRST], job[END], job[FIRST_RUN], job[END_RUN] = first, end, first_run, run_count
            job_count += 1
        first = end
    for i in range(WORDS):  # A spare run, for the last one to prefetch.
        runs[run_count * WORDS + i] = runs[i]
    _deal(tasks, task_count, jobs, job_count, runs, kv_heads, group)
