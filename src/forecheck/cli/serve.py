"""`forecheck serve`."""

import os
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from forecheck.cli import terminal
from forecheck.cli.flags import ModelFlags
from forecheck.server import limits


def _flag(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Server", **settings)


@dataclass
class ServedModelFlags(ModelFlags):
    cache_gb: Annotated[float | None, _flag("The cache's memory. Default: a quarter of what is free.")] = None


def serve(
    model: ServedModelFlags,
    host: Annotated[str, _flag("The address to listen on. 0.0.0.0 is every one.")] = "127.0.0.1",
    port: Annotated[int, _flag("0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, _flag("Clients must send it. Default: $FORECHECK_API_KEY, or none.")] = None,
    cors_origin: Annotated[list[str] | None, _flag("Let pages from here call it. May be repeated.")] = None,
    name: Annotated[str | None, _flag("What to call the model. Default: --model.")] = None,
    max_queue: Annotated[int, _flag("Most answers running and waiting.", min=1)] = limits.QUEUE,
) -> None:
    """Serve OpenAI's API, and a chat page."""
    # FastAPI is slow to import, and no other command needs it.
    from forecheck.server import listening
    from forecheck.server.app import create_app
    from forecheck.server.guard import Guard, is_loopback

    api_key = os.environ.get("FORECHECK_API_KEY") if api_key is None else api_key
    origins = cors_origin or []
    # Loading may take minutes, so whatever else can fail comes first.
    Guard(api_key, origins)
    with listening.listen(host, port) as listener:
        engine = model.load()
        app = create_app(engine, name=name, api_key=api_key, cors_origins=origins, max_queue=max_queue)
        if api_key is None and not is_loopback(listener.getsockname()[0]):
            terminal.report("warning: Anyone who can reach this machine can use the server. Set --api-key.")
        terminal.report(f"Serving on {listening.url_of(listener)}, with the API under /v1")
        listening.run(app, listener)
