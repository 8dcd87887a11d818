"""The results of a batch. The file is also the only record of what has been done."""

import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import click

from ropeway.batch.models import Models
from ropeway.batch.openai_rows import OpenAIRow
from ropeway.batch.pooling_rows import PoolingRow
from ropeway.batch.rows import Row
from ropeway.cli.flags.output import writing
from ropeway.cli.flags.request import is_scored
from ropeway.cli.terminal.screen import one_line
from ropeway.client import Completion, Embeddings, Ranking

_START = b'{"row_digest": "'  # Of every line, so that one cut short can be told from someone else's file.
_LONGEST_LINE = 256 << 20
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")  # JSON leaves these bare, but terminals and line splitters act on them.
_ELSEWHERE = "Give another --out"


class Results:
    def __init__(self, path: Path, file: IO[bytes], digests: Mapping[int, str], models: Models) -> None:
        """Read the results so far. The file is left as it is unless every line is a result of these rows."""
        self._path = path
        self._file = file
        self._models = models
        self.done: set[int] = set()
        self.failed = 0  # The error records of this run.
        self._old_errors: set[int] = set()  # The lines that hold earlier runs' error records.
        file.seek(0)
        whole_bytes = 0
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
            if not line.endswith(b"\n") and len(line) < _LONGEST_LINE and _START.startswith(line[: len(_START)]):
                file.truncate(whole_bytes)
                break
            if line.strip() or not (self.done or self._old_errors):
                answered = self._answered_line(number, line, digests)
                if answered is None:
                    self._old_errors.add(number)
                else:
                    self.done.add(answered)
            whole_bytes += len(line)

    def drop_old_errors(self, stack: ExitStack) -> None:
        """Remove the error records, whose rows will run again. A copy replaces the file, so a crash loses nothing."""
        if not self._old_errors:
            return
        path = self._path.resolve()
        descriptor, name = tempfile.mkstemp(prefix=".ropeway-batch-", dir=path.parent)
        stack.callback(Path(name).unlink, missing_ok=True)
        copy = stack.enter_context(open(descriptor, "wb"))  # noqa: SIM115
        fcntl.flock(copy, fcntl.LOCK_EX)
        self._file.seek(0)
        copy.writelines(line for number, line in enumerate(self._file, 1) if number not in self._old_errors)
        copy.flush()
        os.fsync(copy)
        shutil.copymode(path, name)
        os.replace(name, path)
        self._file = copy

    def _answered_line(self, number: int, text: bytes, digests: Mapping[int, str]) -> int | None:
        """Return the input's line that a result answers, or None for an error record, whose row may have changed."""
        try:
            result = json.loads(text)
            line = int(result["line"])
            digest = result["row_digest"]
            model = result["model"]
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            problem = f"its line {number} is not a result of `ropeway batch`. {_ELSEWHERE}"
        else:
            if result.get("error"):
                return None
            if digests.get(line) != digest:
                problem = f"line {line} of the input, or a flag, has changed since its result was written"
            elif model not in (expected := self._models.may_answer(line)):
                problem = f"its results are from {model}, and the server has {' and '.join(expected)}"
            else:
                return line
            problem += f". {_ELSEWHERE}, or delete it to start again"
        raise click.ClickException(one_line(f"cannot add to {self._path}: {problem}"))

    def add(self, row: Row, answer: Completion, model: str) -> None:
        result: dict[str, Any] = {"row_digest": row.digest, "line": row.line, "id": row.id, "text": answer.text}
        result |= {"finish_reason": answer.finish_reason, "matched_stop": answer.matched_stop, "seed": answer.seed}
        result |= {"usage": asdict(answer.usage), "model": model}
        if "top_logprobs" in row.options:
            result["logprobs"] = [asdict(each) for each in answer.logprobs]
        if answer.reasoning or row.options.get("separate_reasoning") or "max_reasoning_tokens" in row.options:
            result["reasoning"] = answer.reasoning
        if row.options.get("tools"):
            result["tool_calls"] = [asdict(each) for each in answer.tool_calls]
        if is_scored(row.options):
            result["prompt_logprobs"] = [asdict(each) for each in answer.prompt_logprobs]
        self._write(result)
        self.done.add(row.line)

    def add_pooled(self, row: PoolingRow, answer: Embeddings | Ranking, model: str) -> None:
        result: dict[str, Any] = {"row_digest": row.digest, "line": row.line, "id": row.id}
        if isinstance(answer, Ranking):
            result["results"] = [asdict(each) for each in answer.results]
        elif isinstance(row.texts, str):
            result["embedding"] = answer.vectors[0]
        else:
            result["embeddings"] = answer.vectors
        self._write(result | {"usage": asdict(answer.usage), "model": model, "fingerprint": answer.fingerprint})
        self.done.add(row.line)

    def add_record(self, row: OpenAIRow, record: dict[str, Any], model: str) -> None:
        """Write a result or an error in OpenAI's format, with the keys that resuming needs."""
        self._write({"row_digest": row.digest, "line": row.line, "model": model} | record)
        if record["error"]:
            self.failed += 1
        else:
            self.done.add(row.line)

    def _write(self, result: dict[str, Any]) -> None:
        text = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(result, ensure_ascii=False))
        self._file.write(text.encode(errors="backslashreplace") + b"\n")  # An error may quote half a surrogate pair.
        self._file.flush()


@contextmanager
def open_results(path: Path, digests: Mapping[int, str], models: Models) -> Iterator[Results]:
    with writing(path):
        if path.exists() and not path.is_file():
            raise click.ClickException(f"--out is {path}, but must be a file that can be read back")
        with path.open("a+b") as file, ExitStack() as stack:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise click.ClickException(f"another `ropeway batch` is writing {path}") from None
            results = Results(path, file, digests, models)
            results.drop_old_errors(stack)
            yield results
