"""The HTTP front end. It routes everything under /v1, and the routes that programs written for vLLM call."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from aiohttp import web
from msgspec.json import encode

from ropeway.router.api.catalog import Catalog
from ropeway.router.api.http.body import Body
from ropeway.router.api.http.completions.answer import CompletionAnswer
from ropeway.router.api.http.completions.parameters import read_completion_request
from ropeway.router.api.http.dialect import Dialect
from ropeway.router.api.http.failures import Refusal, TooLong, anthropic_error, error_response, openai_error
from ropeway.router.api.http.handler import CompletionContext, CompletionHandler
from ropeway.router.api.http.incoming import Incoming
from ropeway.router.api.http.messages.answer import MessagesAnswer
from ropeway.router.api.http.messages.parameters import read_messages_request
from ropeway.router.api.http.models import ModelList
from ropeway.router.api.http.origins import Origins, is_preflight
from ropeway.router.api.http.pooling.routes import POOLING_ROUTES, serve_pooling
from ropeway.router.api.http.reply import send_json
from ropeway.router.api.http.responses.answer import ResponsesAnswer
from ropeway.router.api.http.responses.parameters import read_responses_request
from ropeway.router.api.http.tokenizer_routes import TokenizerRoutes
from ropeway.router.auth.access import Access
from ropeway.router.errors import RequestError, Unavailable
from ropeway.router.monitoring.refusals import logging_refusals
from ropeway.router.monitoring.request_tracker import RequestTracker, drop_tracebacks, hiding_faults
from ropeway.router.settings import RouterSettings

_MODELS = "/v1/models"
_MESSAGES = "/v1/messages"
_OPEN_PATHS = "/health", "/version"  # Probes call these, so they need no key.
_WITHOUT_CHATS = "/v1/completions", "/detokenize", *POOLING_ROUTES


def _dialects() -> dict[str, Dialect[Any]]:
    """Return the dialect of each path that generates an answer."""
    return {
        "/v1/chat/completions": Dialect("messages", partial(read_completion_request, chat=True), CompletionAnswer),
        "/v1/completions": Dialect("prompt", partial(read_completion_request, chat=False), CompletionAnswer),
        "/v1/responses": Dialect("input", read_responses_request, lambda _, *rest: ResponsesAnswer(*rest)),
        _MESSAGES: Dialect("messages", read_messages_request, lambda _, *rest: MessagesAnswer(*rest)),
    }


class HttpService:
    def __init__(
        self,
        catalog: Catalog,
        access: Access,
        tracker: RequestTracker,
        settings: RouterSettings,
        ready: Callable[[], bool],
    ) -> None:
        self._catalog = catalog
        self._access = access
        self._ready = ready
        self._origins = Origins(settings.allow_origin)
        self._context = CompletionContext(catalog, tracker)
        self._dialects = _dialects()
        tokenizer = TokenizerRoutes(catalog)
        self._tokenizer_routes = {
            f"{_MESSAGES}/count_tokens": tokenizer.count_tokens,
            "/tokenize": tokenizer.tokenize,
            "/detokenize": tokenizer.detokenize,
        }
        self._post_paths = [*self._dialects, *POOLING_ROUTES, *self._tokenizer_routes]
        self._models = ModelList(catalog)
        self._version = version("ropeway")

    def routes(self) -> list[web.RouteDef]:
        """Send every path and method to one handler, so that none goes without authentication by mistake."""
        # A client whose base URL lacks /v1 gets a 404 that names the routes.
        mistaken = [path.removeprefix("/v1") for path in (*self._dialects, "/v1/embeddings", _MODELS)]
        unversioned = [path for path in self._post_paths if not _is_within(path, "/v1")]
        paths = "/v1", r"/v1/{rest:[\s\S]*}", *unversioned, *_OPEN_PATHS, *mistaken
        return [web.route("*", path, self._handle) for path in paths]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        incoming = Incoming.of(request, self._origins.headers(request))
        with_images = self._catalog.reads_images and incoming.path not in _WITHOUT_CHATS
        body = Body(request, self._catalog.intake, self._origins, with_images)
        try:
            with body:
                if request.method == "POST" and (dialect := self._dialects.get(incoming.path)):
                    return await CompletionHandler(self._context, incoming, body, dialect).run()
                if request.method == "POST" and incoming.path in POOLING_ROUTES:
                    return await serve_pooling(self._context, incoming, body)
                with logging_refusals(incoming.path, incoming.id), hiding_faults(incoming.id):
                    return await self._serve_other(incoming, body)
        except RequestError as error:
            drop_tracebacks(error)
            return self._error_response(incoming, error, body.tenant)

    async def _serve_other(self, incoming: Incoming, body: Body) -> web.StreamResponse:
        """Answer a request that generates nothing."""
        if is_preflight(incoming.request):  # A browser sends no key with it.
            response = self._origins.preflight(incoming.request)
            response.headers.update(incoming.response_headers)
            return response
        if incoming.path in _OPEN_PATHS:
            self._check_route(incoming)
            return await send_json(incoming, encode(self._open_answer(incoming.path)))
        tenant = self._access.tenant_of(incoming.headers, incoming.certified)
        self._check_route(incoming)
        if route := self._tokenizer_routes.get(incoming.path):
            return await send_json(incoming, await route(body, tenant, incoming.response_headers))
        name = incoming.path.removeprefix(_MODELS).removeprefix("/")
        answer = self._models.one(name, tenant) if name else self._models.all(tenant)
        return await send_json(incoming, encode(answer))

    def _open_answer(self, path: str) -> dict[str, str]:
        if path == "/version":
            return {"version": self._version}
        if not self._ready():
            raise Unavailable("the server is starting or draining, or no worker is ready")
        return {"status": "ok"}

    def _check_route(self, incoming: Incoming) -> None:
        path = incoming.path
        methods = self._methods(path)
        if not methods:
            routes = ", ".join(self._post_paths)
            message = f"{path[:100]} is not served; the routes are {routes} and {_MODELS}"
            raise Refusal(message, code="unknown_url", status=404)
        if incoming.request.method not in methods:
            raise Refusal(f"{path[:100]} takes {', '.join(methods)}", code="method_not_allowed", status=405)

    def _methods(self, path: str) -> list[str]:
        if _is_within(path, _MODELS) or path in _OPEN_PATHS:
            return ["GET", "HEAD"]
        return ["POST"] if path in self._post_paths else []

    def _error_response(self, incoming: Incoming, error: RequestError, tenant: str) -> web.Response:
        is_prompt = incoming.path not in POOLING_ROUTES  # Too many inputs are no overflow of a context.
        if isinstance(error, TooLong) and is_prompt and (models := self._catalog.models_of(tenant)):
            # The body's `model` was not read, so the context is the longest that it could have asked for.
            error = error.as_overflow(max(each.info().max_context_tokens for each in models))
        body = anthropic_error(error, incoming.id) if _is_within(incoming.path, _MESSAGES) else openai_error(error)
        response = error_response(error, body)
        if response.status == 405:
            response.headers["Allow"] = ", ".join(self._methods(incoming.path))
        response.headers.update(incoming.response_headers)
        return response


def _is_within(path: str, root: str) -> bool:
    return path == root or path.startswith(root + "/")
