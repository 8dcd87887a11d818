"""Serves a request to any of the routes that embed or score."""

from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web

from ropeway.router.api.http.body import Body
from ropeway.router.api.http.handler import CompletionContext
from ropeway.router.api.http.incoming import Incoming
from ropeway.router.api.http.pooling.embeddings import Embeddings
from ropeway.router.api.http.pooling.scores import Rerank, Score
from ropeway.router.api.http.reply import send_json_pieces


class _Route(NamedTuple):
    read: Callable[[bytearray], Embeddings | Rerank | Score]
    input_name: str  # The parameter that a caller is told to shorten if its body is too large.


POOLING_ROUTES = {
    "/v1/embeddings": _Route(Embeddings.read, "input"),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), _Route(Rerank.read, "documents")),
    **dict.fromkeys(("/v1/score", "/score"), _Route(Score.read, "text_2")),
}


async def serve_pooling(context: CompletionContext, incoming: Incoming, body: Body) -> web.StreamResponse:
    route = POOLING_ROUTES[incoming.path]
    tracked = context.tracker.call(
        incoming.path, incoming.headers, request_id=incoming.id, certified=incoming.certified
    )
    with tracked as call:  # This authenticates, so no stranger's body is read.
        asked = await body.read(route.read, route.input_name, call.tenant)
        model = context.catalog.route(asked.request.model, body).inference
        call.model = model.name
        pieces = await asked.answer(model, call, body, incoming.answer_id)
    return await send_json_pieces(incoming, pieces)
