"""Workloads: what each request asks for and when, generated or read from a trace."""

from ropeway.loadtest.workload.lengths import generate_workload
from ropeway.loadtest.workload.recipe import Recipe, Sampled, build_workload
from ropeway.loadtest.workload.rows import Row, Segment, Workload, WorkloadError
from ropeway.loadtest.workload.trace import read_workload

__all__ = [
    "Recipe",
    "Row",
    "Sampled",
    "Segment",
    "Workload",
    "WorkloadError",
    "build_workload",
    "generate_workload",
    "read_workload",
]
