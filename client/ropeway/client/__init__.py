"""Calls ropeway from Python. The names in `__all__` are public; the modules that hold them are not."""

from ropeway.client._async import AsyncClient, AsyncStream
from ropeway.client._errors import (
    AccessDenied,
    DeadlineExceeded,
    InvalidAnswer,
    InvalidRequest,
    Overloaded,
    RopewayError,
    ServerError,
    Unavailable,
)
from ropeway.client._pooling import Embeddings, EmbedOptions, RankedDocument, Ranking, RerankOptions
from ropeway.client._requests import Options, Prompt
from ropeway.client._results import (
    Chunk,
    Completion,
    FailedAdapter,
    ModelInfo,
    PromptLogprobs,
    Status,
    Timings,
    TokenLogprobs,
    ToolCall,
    ToolCallDelta,
    Usage,
    WorkerStatus,
)
from ropeway.client._sync import Client, Stream

__all__ = [
    "AccessDenied",
    "AsyncClient",
    "AsyncStream",
    "Chunk",
    "Client",
    "Completion",
    "DeadlineExceeded",
    "EmbedOptions",
    "Embeddings",
    "FailedAdapter",
    "InvalidAnswer",
    "InvalidRequest",
    "ModelInfo",
    "Options",
    "Overloaded",
    "Prompt",
    "PromptLogprobs",
    "RankedDocument",
    "Ranking",
    "RerankOptions",
    "RopewayError",
    "ServerError",
    "Status",
    "Stream",
    "Timings",
    "TokenLogprobs",
    "ToolCall",
    "ToolCallDelta",
    "Unavailable",
    "Usage",
    "WorkerStatus",
]
