"""The texts that every contender embeds, and what comes of a round."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

from ropeway.loadtest.workload import WorkloadError

Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class Result:
    seconds: float
    vectors: Vectors  # In the order of the passages.

    @property
    def texts_per_second(self) -> float:
        return len(self.vectors) / self.seconds


Run = Callable[[Sequence[str]], Result]


def read_passages(path: Path, count: int) -> list[str]:
    """Return so many of the file's passages, in a fixed random choice, repeating them if there are too few."""
    try:
        lines = [line for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]
        if path.suffix == ".jsonl":
            texts = (record.get("text") or record["prompt"] for record in map(json.loads, lines))
            lines = [line for text in texts for line in text.split("\n") if line.strip()]
    except (ValueError, KeyError, AttributeError) as error:
        raise WorkloadError(f"{path} must be UTF-8 text, or JSON Lines with a text or a prompt: {error!r}") from None
    if not lines:
        raise WorkloadError(f"{path} has no passages")
    Random(0).shuffle(lines)
    return list(islice(cycle(lines), count))
