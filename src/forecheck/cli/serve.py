"""`forecheck serve`."""

import os
from typing import Any

import rich_click as click

from forecheck.cli import terminal
from forecheck.cli.flags import MODEL, PROMPT_CACHE, command, flag, load_engine
from forecheck.server import limits


@command(
    flag("--host", str, "The address to listen on. 0.0.0.0 is every one.", "Server", default="127.0.0.1"),
    flag("--port", click.IntRange(0, 65535), "0 takes a free one.", "Server", default=8000),
    flag("--api-key", str, "Clients must send it. Default: $FORECHECK_API_KEY, or none.", "Server"),
    flag("--cors-origin origins", str, "Let pages from here call it. May be repeated.", "Server", multiple=True),
    flag("--name", str, "What to call the model. Default: --model.", "Server"),
    flag("--max-queue", click.IntRange(1), "Most answers running and waiting.", "Server", default=limits.QUEUE),
    flag("--cache-gb", float, "The cache's memory. Default: a quarter of what is free.", "Server"),
    *MODEL,
    *PROMPT_CACHE,
)
def serve(host: str, port: int, api_key: str | None, origins: tuple[str, ...], max_queue: int, **values: Any) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page."""
    # FastAPI is slow to import, and no other command needs it.
    from forecheck.server import listening
    from forecheck.server.app import create_app
    from forecheck.server.guard import Guard, is_loopback

    api_key = os.environ.get("FORECHECK_API_KEY") if api_key is None else api_key
    # Loading may take minutes, so whatever else can fail comes first.
    Guard(api_key, origins)
    with listening.listen(host, port) as listener:
        engine = load_engine(values, values["cache_gb"])
        app = create_app(engine, name=values["name"], api_key=api_key, cors_origins=origins, max_queue=max_queue)
        if api_key is None and not is_loopback(listener.getsockname()[0]):
            terminal.report("warning: Anyone who can reach this machine can use the server. Set --api-key.")
        terminal.report(f"Serving on {listening.url_of(listener)}, with the API under /v1")
        listening.run(app, listener)
