"""`forecheck serve`."""

import logging
import sys
from logging.handlers import WatchedFileHandler
from typing import Any

import rich_click as click

from forecheck import OptionError
from forecheck.cli import flags, terminal
from forecheck.cli.flags import command, flag
from forecheck.server import limits

_KEEP_ALIVE_HELP = "Unload a model after this idle time, such as 10m, or never for -1. Default: 5m, or -1 with --model."


@command(
    flag("--host", str, "The address to listen on. 0.0.0.0 means all.", "Server", default="127.0.0.1"),
    flag("--port", click.IntRange(0, 65535), "The port to listen on. 0 picks a free one.", "Server", default=8000),
    flag("--api-key", str, "A key that clients must send. Default: $FORECHECK_API_KEY.", "Server", multiple=True),
    flag("--allow-unauthenticated", bool, "Listen beyond loopback without an API key.", "Server"),
    flag("--allowed-host", str, "A Host header to accept when there is no API key.", "Server", multiple=True),
    flag("--cors-origin", str, "An origin, or *, whose web pages may call the server.", "Server", multiple=True),
    flag("--name", str, "The API's name for each model, in order. Default: from --model.", "Server", multiple=True),
    flag("--max-queue", click.IntRange(1), "The most answers running or waiting.", "Server", default=limits.QUEUE),
    flag(
        "--cache-gb", float, "The KV cache's size. Default: a quarter of the memory that the weights leave.", "Server"
    ),
    flag("--log", str, "Log each request to this file, or to standard error for -.", "Server", metavar="PATH"),
    flag("--keep-alive", str, _KEEP_ALIVE_HELP, "Server", metavar="TIME"),
    flag("--allow-pull", bool, "Let clients download models, with /api/pull.", "Server"),
    flag("--allow-delete", bool, "Let clients delete models, with /api/delete. Never those of Ollama.", "Server"),
    flags.model(multiple=True, required=False),
    *flags.LOADING_FLAGS,
    flags.shared_lookup(False),
    *flags.PROMPT_CACHE_FLAGS,
    *flags.SAMPLING_FLAGS,
    flags.TEMPLATE_OPTION,
)
def serve(host: str, port: int, max_queue: int, **values: Any) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page. Without --model, for every local model."""
    # FastAPI is slow to import, and no other command needs it.
    from forecheck.cli.served_models import catalog_for
    from forecheck.server import listening
    from forecheck.server.access_control import AccessControl, keys_from_environment
    from forecheck.server.app import create_app
    from forecheck.server.routes.ollama.management import Permissions

    # Loading may take minutes, so whatever else can fail comes first.
    access_control = AccessControl(
        values["api_key"] or keys_from_environment(), values["cors_origin"], values["allowed_host"]
    )
    _open_logs(values["log"])
    with listening.listen(host, port) as listener:
        if access_control.is_open_on(listener.getsockname()[0]) and not values["allow_unauthenticated"]:
            raise OptionError(
                f"With --host {host} and no key, anyone who can reach this machine could use the server. "
                "Set --api-key, or pass --allow-unauthenticated if it is meant to be open."
            )
        allowed = Permissions(values["allow_pull"], values["allow_delete"])
        app = create_app(catalog_for(values), access_control, max_queue, allowed)
        terminal.eprint(f"Serving on {listening.url_of(listener)}, with the API under /v1")
        listening.run(app, listener)


def _open_logs(path: str | None) -> None:
    logging.getLogger("forecheck.server.models").setLevel(logging.INFO)
    logging.getLogger("forecheck.server.models").addHandler(terminal.InfoHandler())
    if path is None:
        return
    try:
        # WatchedFileHandler reopens the file after log rotation.
        handler = logging.StreamHandler(sys.stderr) if path == "-" else WatchedFileHandler(path)
    except OSError as cause:
        raise OptionError(f"--log cannot write {path}: {cause.strerror}.") from None
    logging.getLogger("forecheck.server.requests").setLevel(logging.INFO)
    logging.getLogger("forecheck.server.requests").addHandler(handler)
