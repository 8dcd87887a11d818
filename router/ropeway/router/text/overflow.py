"""The error for a request that does not fit the context."""

from ropeway.router.errors import CONTEXT_LENGTH_EXCEEDED, InvalidRequest

_BLAME = "The prompt is too long. "


def overflow(problem: str, field: str | None, context_tokens: int, blames_prompt: bool = True) -> InvalidRequest:
    """Gateways and agent frameworks know an overflow by these phrases, and then fall back or shorten the chat."""
    blame = _BLAME if blames_prompt else ""
    phrases = f"{blame}This model's maximum context length is {context_tokens} tokens"
    return InvalidRequest(f"{problem}. {phrases}", field=field, code=CONTEXT_LENGTH_EXCEEDED)


def is_blamed_on_prompt(error: InvalidRequest) -> bool:
    return _BLAME in error.problem
