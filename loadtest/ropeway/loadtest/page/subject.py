"""What a report is about, for its top: the models, the workloads and the loads of its runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ropeway.loadtest.saved.differences import shown
from ropeway.loadtest.saved.runs import Run

MAX_VALUES = 6


def subject_of(runs: Sequence[Run]) -> dict[str, str]:
    """Return the distinct values under each heading. A heading that no run recorded is left out."""
    readers: dict[str, Callable[[Mapping[str, Any]], str]] = {"Model": _model, "Workload": _workload, "Load": _load}
    subject = {}
    for heading, read in readers.items():
        values = list(dict.fromkeys(filter(None, (read(run.settings) for run in runs))))
        more = f"; and {len(values) - MAX_VALUES} more" if len(values) > MAX_VALUES else ""
        if values:
            subject[heading] = "; ".join(values[:MAX_VALUES]) + more
    return subject


def _model(settings: Mapping[str, Any]) -> str:
    return str(settings.get("server.model") or "")


def _workload(settings: Mapping[str, Any]) -> str:
    rows, prompt, output = (settings.get(f"workload.{name}") for name in ("rows", "prompt_tokens", "output_tokens"))
    file = settings.get("workload.file")
    if not (_is_count(rows) and rows):
        return str(file or "")
    text = f"{rows:,} {'' if file else 'generated '}request{'s' if rows > 1 else ''}{f' from {file}' if file else ''}"
    # The length of a text depends on the server's tokenizer.
    lengths = {"prompt": None if settings.get("prompts.kind") == "text" else prompt, "output": output}
    if _is_count(inputs := settings.get("requests.embed_inputs")):
        text += f" to embed {inputs:,} inputs"
        del lengths["output"]
    means = [f"{total / rows:,.0f} {name}" for name, total in lengths.items() if _is_count(total)]
    return f"{text}, averaging {' and '.join(means)} tokens" if means else text


def _load(settings: Mapping[str, Any]) -> str:
    if clients := settings.get("load.clients"):
        return f"{shown(clients)} client{'' if clients == 1 else 's'}"
    rate = settings.get("load.offered_rate")
    return f"{rate:.3g} requests/s" if isinstance(rate, float) else ""


def _is_count(value: Any) -> bool:
    """A saved file's settings may hold anything."""
    return isinstance(value, int) and 0 <= value <= 10**15
