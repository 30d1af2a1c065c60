"""Counts how each request ends, and sees that every failure reaches the client in its protocol's shape."""

import time
from collections.abc import Callable

from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forecheck.server.body import Json
from forecheck.server.errors import ApiError, explain
from forecheck.server.metrics import Metrics
from forecheck.server.request_log import figures_of, log_request

CLIENT_LEFT = 499  # nginx's name for it


class Outcomes:
    def __init__(self, app: ASGIApp, metrics: Metrics, error_body: Callable[[ApiError, str], Json]) -> None:
        """`error_body` is also given the path."""
        self._app, self._metrics, self._error_body = app, metrics, error_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        arrival, status, is_complete = time.perf_counter(), None, False
        figures_of(scope)  # A router may give its route a copy of the scope.

        async def noting(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except Exception as error:
            failure = explain(error)
            if status is None:
                path = scope["path"].removeprefix(scope.get("root_path", ""))
                response = JSONResponse(self._error_body(failure, path), failure.status, failure.headers)
                await response(scope, receive, noting)
        finally:
            # The route's pattern, since a client could invent paths without end.
            route = getattr(scope.get("route"), "path", "other")
            ending, seconds = status if status and is_complete else CLIENT_LEFT, time.perf_counter() - arrival
            self._metrics.requests.labels(route, ending).inc()
            if ending == 200 and scope["method"] == "POST":
                self._metrics.request_seconds.labels(route).observe(seconds)
            log_request(scope, route, ending, seconds)
        return None
