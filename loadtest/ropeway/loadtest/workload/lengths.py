"""Lengths drawn from a distribution."""

import numpy as np

from ropeway.loadtest.workload.rows import MAX_ROWS, MAX_TOKENS, Row, Workload, WorkloadError


def generate_workload(
    rows: int = 64,
    *,
    seed: int = 0,
    prompt_median: int = 96,
    output_median: int = 72,
    prompt_max: int = 512,
    output_max: int = 320,
    sigma: float = 0.8,
) -> Workload:
    """Draw clipped log-normal lengths. More rows from the same seed extend the workload and keep its start."""
    if rows > MAX_ROWS:
        raise WorkloadError(f"{rows} rows were asked for, but the limit is {MAX_ROWS}")
    if not 0 <= sigma <= 10:
        raise WorkloadError(f"sigma is {sigma}, but must be from 0 to 10")
    for name, median, longest in ("prompt", prompt_median, prompt_max), ("output", output_median, output_max):
        if not median <= longest <= MAX_TOKENS:
            raise WorkloadError(f"--{name}-max is {longest}, but must be from the median, {median}, to {MAX_TOKENS}")
    # Unlike numpy's newer generators, RandomState promises the same numbers in every release.
    drawn = np.random.RandomState(seed).lognormal(np.log([prompt_median, output_median]), sigma, size=(rows, 2))
    lengths = drawn.round().clip(1, [prompt_max, output_max]).astype(int).tolist()
    return Workload(None, tuple(Row(*pair) for pair in lengths))
