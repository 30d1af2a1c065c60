"""The server as a Ray Serve application: `serve run forecheck.server.ray:app model=... cpus=...`.

Each replica is an engine behind the usual FastAPI app. Ray routes the requests and replaces a replica that dies.
"""

import inspect
import logging
from pathlib import Path

import ray
from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, field_validator
from ray import serve
from ray.serve.context import _get_global_client

from forecheck import Engine, OptionError
from forecheck.files import read_text
from forecheck.server import limits
from forecheck.server.access_control import KEY_VARIABLE, AccessControl, keys_from_environment
from forecheck.server.app import create_app
from forecheck.server.state.catalog import NamedCatalog
from forecheck.server.state.model_names import model_names
from forecheck.server.state.served_model import ServedModel

# Ray gives a replica five requests at a time unless told otherwise, and queues the rest without limit. Far above
# the replica's own queue, it holds nothing back: batches fill, /health answers, and a full queue gives our 429.
_ONGOING_BEYOND_QUEUE = 10_000
_DRAIN_SECONDS = 600
# Ray replaces a dead replica only once a check has failed.
_HEALTH_CHECK_SECONDS = 2
# The arguments that go to the engine as they are. `chat_template` is a path here, and its text there.
_ENGINE_ARGUMENTS = inspect.signature(Engine).parameters.keys() - {"chat_template"}


class Arguments(BaseModel):
    """The name=value arguments of `serve run`. Ray converts the strings, and the engine checks its own arguments."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    model: str
    # No default: the machine that deploys need not resemble those that serve.
    cpus: PositiveInt
    gpus: NonNegativeFloat = 0
    replicas: PositiveInt = 1
    draft: str | None = "auto"
    lora: str | None = None
    weights: str | None = None
    backend: str = "auto"
    context: int | None = None
    cache_gb: float | None = None
    memory_gb: float | None = None
    kv_cache_dtype: str | None = None
    shared_lookup: bool = False
    chat_template: Path | None = None
    name: str | None = None
    api_key: list[str] = Field(default_factory=keys_from_environment, repr=False)
    allow_unauthenticated: bool = False
    allowed_hosts: list[str] = []
    cors_origins: list[str] = []
    max_queue: PositiveInt = limits.QUEUE

    @field_validator("draft")
    @classmethod
    def _read_none(cls, draft: str | None) -> str | None:
        return None if draft and draft.lower() == "none" else draft

    @field_validator("cors_origins", "allowed_hosts", mode="before")
    @classmethod
    def _split_at_commas(cls, names: object) -> object:
        return names.split(",") if isinstance(names, str) else names

    @field_validator("api_key", mode="before")
    @classmethod
    def _split_at_spaces(cls, keys: object) -> object:
        """Keys are separated by spaces, since a key may contain a comma."""
        return keys.split(" ") if isinstance(keys, str) else [] if keys is None else keys

    def access_control(self) -> AccessControl:
        return AccessControl(self.api_key or keys_from_environment(), self.cors_origins, self.allowed_hosts)


def app(arguments: Arguments) -> serve.Application:
    # Refuses a bad key or origin here, and not after each replica has loaded its model.
    arguments.access_control()
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="Forecheck",
        num_replicas=arguments.replicas,
        ray_actor_options={"num_cpus": arguments.cpus, "num_gpus": arguments.gpus},
        max_ongoing_requests=arguments.max_queue + _ONGOING_BEYOND_QUEUE,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        health_check_period_s=_HEALTH_CHECK_SECONDS,
    )
    application: serve.Application = deployment.bind(arguments)
    return application


class _Replica:
    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments

    def __serve_build_asgi_app__(self) -> FastAPI:
        arguments = self._arguments
        access_control, host = arguments.access_control(), _proxy_host()
        if host and access_control.is_open_on(host) and not arguments.allow_unauthenticated:
            raise OptionError(
                f"Ray listens on {host} and there is no key, so anyone who can reach it could use the server. "
                f"Set {KEY_VARIABLE}, or the argument allow_unauthenticated=true if it is meant to be open."
            )
        # The resources come from Ray, since a config file may override what `app` reserved.
        reserved = ray.get_runtime_context().get_assigned_resources()  # type: ignore[no-untyped-call]
        engine = Engine(
            **arguments.model_dump(include=_ENGINE_ARGUMENTS),
            chat_template=read_text(arguments.chat_template, OptionError) if arguments.chat_template else None,
            threads=max(1, int(reserved.get("CPU", 0))),
            device=None if reserved.get("GPU") else "cpu",
        )
        logging.getLogger("ray.serve").info("Loaded %s", engine.info)
        (name,) = model_names([arguments.model], [arguments.name] if arguments.name else [])
        return create_app(NamedCatalog([ServedModel.from_engine(engine, name)]), access_control, arguments.max_queue)


def _proxy_host() -> str | None:
    """The address that Ray's HTTP proxies listen on. Ray has no public way to tell a replica."""
    client = _get_global_client()
    assert client is not None
    host: str | None = client.http_config.host
    return host
