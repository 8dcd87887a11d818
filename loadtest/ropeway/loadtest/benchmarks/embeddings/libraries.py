"""The contenders that are libraries. Each runs in float32 in a process of its own, at the best of several settings."""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tokenizers import Tokenizer

from ropeway.loadtest.benchmarks.embeddings.passages import Result, Run, Vectors

_BATCH_SIZES = 1, 2, 4, 8, 16, 32
_SAMPLE_BATCHES = 3  # Of the largest size, on which the settings are tried.
_FINALISTS = 3  # One timing may be unlucky.

Encode = Callable[[list[str], int], Vectors]  # From texts and a batch size.


@dataclass(frozen=True)
class Setting:
    batch_size: int
    callers: int  # Threads that each embed their own share of the texts.
    threads: int  # Within each call.
    fused: bool = False  # Whether ONNX Runtime's optimiser for transformers has rewritten the graph.

    def __str__(self) -> str:
        return f"batches of {self.batch_size}, {self.callers} x {self.threads} threads{', fused' * self.fused}"


class Library(Hashable, Protocol):
    def variants(self, setting: Setting) -> list[Setting]:
        """Return the setting with each choice of the library's own."""

    def load(self, threads: int, fused: bool) -> Encode: ...


@dataclass(frozen=True)
class SentenceTransformers:
    model: str

    def variants(self, setting: Setting) -> list[Setting]:
        return [setting]

    def load(self, threads: int, fused: bool) -> Encode:
        import torch

        model = self._model()

        def encode(texts: list[str], batch_size: int) -> Vectors:
            torch.set_num_threads(threads)
            return np.asarray(model.encode(texts, batch_size=batch_size, show_progress_bar=False))

        return encode

    def tokenizer(self) -> str:
        """Return the tokenizer as JSON, set to cut a text where this library does."""
        model = self._model()
        tokenizer = model.tokenizer.backend_tokenizer
        tokenizer.no_padding()
        tokenizer.enable_truncation(model.max_seq_length)
        return str(tokenizer.to_str())

    def _model(self) -> Any:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(self.model, device="cpu").float()


@dataclass(frozen=True)
class OnnxRuntime:
    """The graph ends at the tokens' states. Their mean is taken and normalised here."""

    graph: Path
    tokenizer: str

    def variants(self, setting: Setting) -> list[Setting]:
        return [setting, replace(setting, fused=True)]

    def load(self, threads: int, fused: bool) -> Encode:
        import onnxruntime
        from onnxruntime.transformers.optimizer import optimize_model

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        with tempfile.NamedTemporaryFile(suffix=".onnx") as rewritten:
            if fused:
                optimize_model(str(self.graph), opt_level=0).save_model_to_file(rewritten.name)
            session = onnxruntime.InferenceSession(rewritten.name if fused else self.graph, options)
        return partial(_encode_with_onnx, session, Tokenizer.from_str(self.tokenizer))


def _encode_with_onnx(session: Any, tokenizer: Tokenizer, texts: list[str], batch_size: int) -> Vectors:
    rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([len(row) for row in rows])
    means = []
    for first in range(0, len(rows), batch_size):
        batch = [rows[number] for number in order[first : first + batch_size]]
        lengths = np.array([len(row) for row in batch])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(batch)
        given = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        states = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})[0]
        means += [own[:length].mean(0) for own, length in zip(states, lengths, strict=True)]
    vectors = np.stack(means)[np.argsort(order)]
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def tuned(executor: ProcessPoolExecutor, library: Library, texts: Sequence[str], threads: int) -> tuple[Setting, Run]:
    """Find the library's fastest setting in the executor's process, and return it with a way to run there."""
    setting = executor.submit(_fastest, library, texts, threads).result()
    return setting, lambda texts: executor.submit(_run, library, setting, texts).result()


def _fastest(library: Library, texts: Sequence[str], threads: int) -> Setting:
    """Choose the threads and the graph at a middling batch size, then the batch size, and then retry the best few."""
    ordered, size = sorted(texts, key=len), max(_BATCH_SIZES)
    # Neighbours among the sorted texts need as little padding as all of them do.
    firsts = sorted(set(np.linspace(0, max(0, len(ordered) - size), _SAMPLE_BATCHES, dtype=int)))
    sample = [text for first in firsts for text in ordered[first : first + size]]
    speeds: dict[Setting, float] = {}

    def best_after(settings: Iterable[Setting]) -> list[Setting]:
        for setting in settings:
            _run(library, setting, sample[: setting.callers])  # Loads it.
            speed = _run(library, setting, sample).texts_per_second
            print(f"{type(library).__name__}, {setting}: {speed:.1f} texts/s on a sample", file=sys.stderr)
            speeds[setting] = max(speed, speeds.get(setting, 0))
        return sorted(speeds, key=speeds.__getitem__, reverse=True)

    splits = Setting(4, callers=1, threads=threads), Setting(4, callers=threads, threads=1)
    best = best_after(variant for split in splits for variant in library.variants(split))[0]
    finalists = best_after(replace(best, batch_size=size) for size in _BATCH_SIZES if size != best.batch_size)
    return best_after(finalists[:_FINALISTS])[0]


@cache
def _loaded(library: Library, callers: int, threads: int, fused: bool) -> tuple[ThreadPoolExecutor, list[Encode]]:
    """Each caller has its own copy, since a tokenizer's settings may not be shared between threads."""
    return ThreadPoolExecutor(callers), [library.load(threads, fused) for _ in range(callers)]


def _run(library: Library, setting: Setting, texts: Sequence[str]) -> Result:
    pool, encoders = _loaded(library, setting.callers, setting.threads, setting.fused)
    began = time.perf_counter()
    order = np.argsort([len(text) for text in texts])
    shares = [order[caller :: setting.callers] for caller in range(min(setting.callers, len(texts)))]
    calls = [
        pool.submit(encode, [texts[number] for number in share], setting.batch_size)
        for encode, share in zip(encoders, shares, strict=False)
    ]
    vectors = np.concatenate([call.result() for call in calls])[np.argsort(np.concatenate(shares))]
    return Result(time.perf_counter() - began, vectors)
