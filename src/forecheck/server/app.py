"""Puts the routes together."""

from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from forecheck.server import limits
from forecheck.server.body import Json
from forecheck.server.clients import Client
from forecheck.server.errors import ApiError
from forecheck.server.exchange import Exchange, Need, Report, encode
from forecheck.server.guard import Guard
from forecheck.server.markdown import markdown
from forecheck.server.metrics import Metrics
from forecheck.server.models import Models
from forecheck.server.outcomes import Outcomes
from forecheck.server.queue import Queue
from forecheck.server.reply import Generating
from forecheck.server.routes.anthropic import exchange as anthropic
from forecheck.server.routes.llama_server import reports as llama_server
from forecheck.server.routes.llama_server.completion import Completion, Infilling
from forecheck.server.routes.llama_server.either import either_completion
from forecheck.server.routes.ollama import exchange as ollama
from forecheck.server.routes.ollama import reports as ollama_reports
from forecheck.server.routes.openai.chat import Chat
from forecheck.server.routes.openai.completions import Completions
from forecheck.server.routes.responses import stored
from forecheck.server.routes.responses.exchange import Responses
from forecheck.server.served import Served
from forecheck.server.static import page
from forecheck.server.store import Store

# Clients differ in whether they add "/v1" to the address that they are given.
_PREFIXES = ("/v1", "")
_Opening = Callable[[Store], Callable[[Served, Json], Exchange]]  # given the client's stored responses


def _stateless(exchange_type: Callable[[Served, Json], Exchange]) -> _Opening:
    return lambda store: exchange_type


_VERSIONED: dict[str, _Opening] = {
    "/chat/completions": _stateless(Chat),
    "/completions": _stateless(Completions),
    "/responses": lambda store: partial(Responses, store),
    "/messages": _stateless(anthropic.Messages),
    "/messages/count_tokens": _stateless(partial(Report, anthropic.count_tokens)),
}
_POSTS: dict[str, _Opening] = {
    **{prefix + path: opening for prefix in _PREFIXES for path, opening in _VERSIONED.items()},
    "/api/chat": _stateless(ollama.Chat),
    "/api/generate": _stateless(ollama.Generate),
    "/api/show": _stateless(partial(Report, ollama_reports.show)),
    "/completions": _stateless(either_completion),
    "/completion": _stateless(Completion),
    "/infill": _stateless(Infilling),
    "/tokenize": _stateless(partial(Report, llama_server.tokenize)),
    "/detokenize": _stateless(partial(Report, llama_server.detokenize)),
    "/apply-template": _stateless(partial(Report, llama_server.apply_template)),
}
_COUNTING = ("/count_tokens", "/tokenize", "/apply-template")
_NEEDS: dict[str, Callable[[Json], Need]] = {
    "/api/chat": ollama.need,
    "/api/generate": ollama.need,
    "/api/show": lambda body: "description",
}
_GETS = {
    "/api/tags": ollama_reports.tags,
    "/api/ps": ollama_reports.running,
    "/api/version": ollama_reports.version,
}


def create_app(served: Sequence[Served], guard: Guard, max_queue: int = limits.QUEUE) -> FastAPI:
    """The server as an ASGI application."""
    models, queue = Models(served), Queue(max_queue)
    metrics, large_bodies = Metrics(models, queue), ThreadPoolExecutor(1)

    def endpoint(path: str) -> Callable[[Client], Awaitable[Response]]:
        need: Callable[[Json], Need] = _NEEDS.get(path, lambda body: "engine")

        async def answer(client: Annotated[Client, Depends(guard)]) -> Response:
            exchange_type, only_counts = _POSTS[path](client.store), path.endswith(_COUNTING)
            return _Handover(Generating(client, exchange_type, only_counts, need, models, queue, metrics, large_bodies))

        return answer

    guarded = APIRouter(dependencies=[Depends(guard)])
    for path in _POSTS:
        guarded.post(path)(endpoint(path))
    for path, report in _GETS.items():
        guarded.api_route(path, methods=["GET", "HEAD"])(_reporting(partial(report, models)))

    @guarded.api_route("/props", methods=["GET", "HEAD"])
    def props(model: str = "") -> Response:
        return Response(encode(llama_server.props(models.named(model))), media_type="application/json")

    guarded.include_router(markdown)
    for prefix in _PREFIXES:
        _add_models(guarded, prefix, models)
        _add_stored(guarded, prefix, guard)
    guarded.get("/metrics")(lambda: Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST))

    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.include_router(guarded)
    app.include_router(page)
    for prefix in _PREFIXES:
        app.api_route(prefix + "/health", methods=["GET", "HEAD"])(_health)
    app.add_middleware(Outcomes, metrics=metrics, error_body=_error_body)
    if guard.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=guard.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


def _add_models(router: APIRouter, prefix: str, models: Models) -> None:
    @router.get(prefix + "/models")
    async def list_models() -> Response:
        ends = {"has_more": False, "first_id": models.all[0].name, "last_id": models.all[-1].name}
        return JSONResponse({"object": "list", "data": list(map(_model_entry, models.all)), **ends})

    @router.get(prefix + "/models/{name:path}")
    async def get_model(name: str) -> Response:
        if not models.are_several and not models.all[0].is_called(name):
            raise models.unknown(name)
        return JSONResponse(_model_entry(models.named(name)))


def _model_entry(served: Served) -> Json:
    """With OpenAI's fields, Anthropic's, and the context as vLLM and llama-server give it."""
    entry = {"id": served.name, "object": "model", "created": served.created, "owned_by": "forecheck"}
    entry |= {"max_model_len": served.context, "meta": {"n_ctx": served.context}}
    entry |= {"type": "model", "display_name": served.name}
    return entry | {"created_at": served.created_at, "max_input_tokens": served.context, "lifecycle": "active"}


def _add_stored(router: APIRouter, prefix: str, guard: Guard) -> None:
    @router.api_route(prefix + "/responses/{key}", methods=["GET", "DELETE"])
    def stored_response(key: str, request: Request, client: Annotated[Client, Depends(guard)]) -> Response:
        return JSONResponse((stored.retrieve if request.method == "GET" else stored.delete)(client.store, key))


def _reporting(report: Callable[[], Json]) -> Callable[[], Response]:
    return lambda: JSONResponse(report())


def _error_body(error: ApiError, path: str) -> Json:
    if path.removeprefix("/v1").startswith("/messages"):
        return anthropic.error_body(error)
    return ollama.error_body(error) if path.startswith("/api/") else error.body()


class _Handover(Response):
    """Gives the connection to an application that reads and answers the request itself."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


async def _health() -> Response:
    return JSONResponse({"status": "ok"})


async def _no_route(request: Request, error: HTTPException) -> Response:
    posts = ", ".join(path for path in _POSTS if path not in _VERSIONED)
    message = (
        f"There is no {request.method} {request.scope['path']!r:.100}. This server has POST {posts} "
        f"and GET /v1/models, /health, /metrics, /props, {', '.join(_GETS)}."
    )
    raise ApiError(message, status=error.status_code, code="unknown_url", headers=error.headers)
