"""What each kind of model can do, in the words of its info and of its refusals."""

from typing import Any

from ropeway.protos import inference_pb2 as api
from ropeway.protos.pipeline import Pipeline
from ropeway.router.errors import InvalidRequest

_VERBS = {api.TASK_GENERATE: "generate", api.TASK_EMBED: "embed", api.TASK_SCORE: "rerank"}
_ABILITIES = {
    api.TASK_GENERATE: "generates text, with Generate or /v1/chat/completions",
    api.TASK_EMBED: "embeds, with Embed or /v1/embeddings, and reranks, with Rerank or /v1/rerank",
    api.TASK_SCORE: "reranks, with Rerank, /v1/rerank or /v1/score",
}


def task_of(pipeline: Pipeline | None) -> api.Task:
    if pipeline is None:
        return api.TASK_GENERATE
    return api.TASK_EMBED if pipeline.task == "embed" else api.TASK_SCORE


def task_info(pipeline: Pipeline | None) -> dict[str, Any]:
    """Return the fields of a model's info that describe its task."""
    if pipeline is None:
        return {}
    width = pipeline.head.width
    dimensions = min(pipeline.dimensions or width, width) if pipeline.task == "embed" else 0
    return {"task": task_of(pipeline), "dimensions": dimensions, "prompt_names": sorted(pipeline.prompts)}


def wrong_task(model: str, task: api.Task, wanted: api.Task) -> InvalidRequest:
    message = f"the model {model} cannot {_VERBS[wanted]}; it {_ABILITIES[task]}"
    return InvalidRequest(message, code="unsupported_task")
