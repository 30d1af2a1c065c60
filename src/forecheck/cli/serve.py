"""`forecheck serve`."""

import logging
import sys
from dataclasses import replace
from functools import partial
from logging.handlers import WatchedFileHandler
from typing import TYPE_CHECKING, Any

import rich_click as click

import forecheck
from forecheck import OptionError
from forecheck.cli import flags, terminal
from forecheck.cli.flags import FlagValues, command, flag, load_engine
from forecheck.cli.models import pulled_line
from forecheck.server import limits

if TYPE_CHECKING:
    from forecheck.server.state.served_model import ServedModel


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
    flags.model(multiple=True),
    *flags.LOADING_FLAGS,
    flags.shared_lookup(False),
    *flags.PROMPT_CACHE_FLAGS,
    *flags.SAMPLING_FLAGS,
    flags.TEMPLATE_OPTION,
)
def serve(host: str, port: int, max_queue: int, **values: Any) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page."""
    # FastAPI is slow to import, and no other command needs it.
    from forecheck.server import listening
    from forecheck.server.access_control import AccessControl, keys_from_environment
    from forecheck.server.app import create_app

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
        app = create_app(_prepare_models(values), access_control, max_queue)
        terminal.eprint(f"Serving on {listening.url_of(listener)}, with the API under /v1")
        listening.run(app, listener)


def _prepare_models(values: FlagValues) -> "list[ServedModel]":
    """Downloads and checks every model, so that no request waits for a download, and loads the first."""
    from huggingface_hub import constants as hub_settings

    from forecheck.server.state.model_names import model_names
    from forecheck.server.state.served_model import ServedModel

    sources, defaults = values["model"], flags.read_options(values)
    names = model_names(sources, values["name"])
    loads = [partial(load_engine, {**values, "model": source}, values["cache_gb"]) for source in sources]
    if len(sources) == 1:
        return [ServedModel.from_engine(loads[0](), names[0], defaults)]
    if values["lora"] or values["lora_scaled"]:
        raise OptionError("--lora goes with one --model. To serve several, name each adapter's folder as a --model.")
    models, draft = [], flags.read_draft(values["draft"])
    for name, source, load in zip(names, sources, loads, strict=True):
        pulled = forecheck.pull(
            source, draft, weights=values["weights"], backend=values["backend"], context=values["context"], update=False
        )
        terminal.eprint(pulled_line(pulled))
        if values["memory_gb"] and 0 < values["memory_gb"] * 1e9 < pulled.memory_bytes:
            pulled = replace(pulled, memory_bytes=int(values["memory_gb"] * 1e9))
        models.append(ServedModel(name, pulled, load, defaults))
    # A later load would otherwise look for newer files, or try again for a draft.
    hub_settings.HF_HUB_OFFLINE = True
    models[0].load()
    return models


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
