"""What the router does to a worker's results. It is plain Python, so a result has the same bits on any router."""

import math
import operator
from array import array
from typing import TypeAlias

from ropeway.protos.pipeline import Pipeline
from ropeway.protos.pipeline_modules import Normalize

Vector: TypeAlias = "array[float]"  # Of float32.


def embedding(vector: Vector, pipeline: Pipeline, dimensions: int = 0) -> Vector:
    """Keep the `dimensions` that a caller asks for, as OpenAI does, or else those that sentence-transformers would."""
    if not dimensions:
        return vector[: pipeline.dimensions] if pipeline.dimensions else vector
    if dimensions == len(vector) or pipeline.head.steps[-1:] != (Normalize(),):
        return vector[:dimensions]
    kept = vector[:dimensions]
    length = _length(kept)
    return array("f", [value / length for value in kept])


def cosine(first: Vector, second: Vector) -> float:
    return _float32(_dot(first, second) / (_length(first) * _length(second)))


def activated(logit: float, activation: str) -> float:
    if activation == "sigmoid":
        small = math.exp(-abs(logit))  # The other sign could overflow.
        return _float32((1 if logit >= 0 else small) / (1 + small))
    return _float32(math.tanh(logit)) if activation == "tanh" else logit


def _dot(first: Vector, second: Vector) -> float:
    return math.fsum(map(operator.mul, first, second))


def _length(vector: Vector) -> float:
    return max(math.sqrt(_dot(vector, vector)), 1e-12)


def _float32(value: float) -> float:
    """Round a score as gRPC will, so that both front ends give the same one."""
    return array("f", [value])[0]
