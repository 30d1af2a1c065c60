"""`/api/pull` and `/api/delete`, which a server offers only where a flag allows them."""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect

import forecheck
from forecheck import ForecheckError, ModelError
from forecheck.server import limits
from forecheck.server.errors import ApiError, to_api_error, without_paths
from forecheck.server.monitoring.request_log import log_entry_of
from forecheck.server.output.encoding import json_line
from forecheck.server.parsing.body import Json, parse_body, read_body
from forecheck.server.parsing.fields import RequestBody
from forecheck.server.routes.ollama.generation import error_body
from forecheck.server.state.local_catalog import LocalCatalog
from forecheck.server.state.model_pool import ModelPool

# A model of the Hub or of Ollama's library. A client can name no other host, and no file of the server's.
_PULLABLE = re.compile(
    r"((https://)?(hf\.co|huggingface\.co|ollama\.com|registry\.ollama\.ai)/)?"
    r"(?P<repository>(?P<owner>\w[\w-]*/)?\w[\w.-]*)(@\w[\w.+-]*)?(:(?(owner)(\w[\w.+-]*/)*)\w[\w.+-]*)?",
    re.ASCII | re.IGNORECASE,
)
_CONCURRENT_PULLS = 2
_PROGRESS_SECONDS = 0.1

_log = logging.getLogger("forecheck.server.models")


class Permissions(NamedTuple):
    pull: bool = False
    delete: bool = False


class _ModelRequest(RequestBody):
    model: str = ""
    name: str = ""  # what older clients call `model`
    stream: bool = True


class ModelManagement:
    def __init__(self, models: ModelPool, allowed: Permissions) -> None:
        self._models, self._allowed = models, allowed
        self._pulling_threads = ThreadPoolExecutor(_CONCURRENT_PULLS)

    async def pull(self, request: Request) -> Response:
        self._require(self._allowed.pull, "pull", "`forecheck pull`")
        name, is_streamed = await _read(request)
        found = _PULLABLE.fullmatch(name) if len(name) <= limits.NAME_LENGTH else None
        if not found or os.path.exists(name):  # noqa: PTH110 - Path's raises for a name that is too long.
            message = f"{name!r:.100} is no name of a model on the Hugging Face Hub or in Ollama's library."
            raise ApiError(message, "model", code="invalid_value")
        updates = self._updates(name, found["repository"])
        if is_streamed:
            return StreamingResponse(_lines(updates, request), media_type="application/x-ndjson")
        async with contextlib.aclosing(updates):
            async for _ in updates:
                if await request.is_disconnected():
                    raise ClientDisconnect
        return JSONResponse({"status": "success"})

    async def delete(self, request: Request) -> Response:
        catalog = self._require(self._allowed.delete, "delete", "`forecheck rm`")
        name, _ = await _read(request)
        local = await asyncio.to_thread(catalog.find_for_deletion, name)
        log_entry_of(request.scope).model = local.name
        try:
            await asyncio.to_thread(local.remove)
        except ModelError as cause:
            _log.warning("%s", cause)
            status = 403 if local.store == "ollama" else 500
            raise ApiError(without_paths(str(cause), local.name), status=status, code="model_not_deleted") from None
        _log.info("Deleted %s", local.name)
        await asyncio.to_thread(catalog.scan)
        self._models.drop_outdated()
        return Response()

    def _require(self, is_allowed: bool, action: str, command: str) -> LocalCatalog:
        if not (is_allowed and isinstance(catalog := self._models.catalog, LocalCatalog)):
            message = f"This server may not {action} models. Use {command}, or start it with --allow-{action}."
            raise ApiError(message, status=403, code=f"{action}_not_allowed")
        return catalog

    async def _updates(self, name: str, repository: str) -> AsyncGenerator[Json | None, None]:
        """Downloads a model, and yields Ollama's progress, and None after each look. Closing this stops it."""
        progress: dict[str, tuple[int, int]] = {}
        is_closed = False

        def record(file: str, completed: int, total: int) -> None:
            if is_closed:
                raise ClientDisconnect
            progress[file] = completed, total

        # A request names one model, so no draft is fetched with it.
        work = self._pulling_threads.submit(forecheck.pull, name, None, progress=record)
        download, sent = asyncio.wrap_future(work), dict[str, tuple[int, int]]()
        try:
            yield {"status": "pulling manifest"}
            while not download.done() or sent != progress:
                await asyncio.wait([download], timeout=_PROGRESS_SECONDS)
                before, sent = sent, progress.copy()
                for file, counts in sent.items():
                    if counts != before.get(file):
                        yield _progress(file, *counts)
                yield None
            _log.info("Pulled %s", download.result().model)
            yield {"status": "success"}
        except ForecheckError as cause:
            _log.warning("Cannot pull %s: %s", name, cause)
            message = f"Cannot pull {name}: {without_paths(str(cause), name, repository)}"
            raise ApiError(message, "model", status=500, code="model_not_pulled") from None
        finally:
            is_closed = True
            download.cancel()


async def _read(request: Request) -> tuple[str, bool]:
    """The model's name, and whether the reply is to be streamed."""
    fields = _ModelRequest.parse(await asyncio.to_thread(parse_body, await read_body(request)))
    if not (name := fields.model or fields.name):
        raise ApiError("model is required.", "model", code="missing_required_parameter")
    return name, fields.stream


def _progress(file: str, completed: int, total: int) -> Json:
    """Clients keep a progress bar for each digest. A Hub file's is that of its name, and only tells files apart."""
    is_digest = file.startswith("sha256:")
    digest = file if is_digest else f"sha256:{hashlib.sha256(file.encode()).hexdigest()}"
    return {
        "status": f"pulling {file[7:19] if is_digest else file}",
        "digest": digest,
        "total": total,
        "completed": completed,
    }


async def _lines(updates: AsyncGenerator[Json | None, None], request: Request) -> AsyncIterator[bytes]:
    try:
        async with contextlib.aclosing(updates):
            async for update in updates:
                if await request.is_disconnected():
                    return
                if update:
                    yield json_line(update)
    except Exception as error:
        failure = to_api_error(error)
        log_entry_of(request.scope).error = failure.code_or_type
        yield json_line(error_body(failure))
