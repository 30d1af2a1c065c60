"""Serves the page, which holds no secret and so needs no key."""

from pathlib import Path

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

_FOLDER = Path(__file__).with_name("page")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    """The files are read once, so no request ever names a path on disk."""
    files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in _FOLDER.glob("*") if path.suffix in _TYPES}
    router = APIRouter()

    @router.api_route("/page/{name}", methods=["GET", "HEAD"])
    async def file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, media_type = files[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await file("index.html")

    return router
