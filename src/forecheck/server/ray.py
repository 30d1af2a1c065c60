"""The server as a Ray Serve application: `serve run forecheck.server.ray:app model=... cpus=...`.

Each replica is an engine behind the usual FastAPI app. Ray routes the requests and replaces a replica that dies.
"""

import logging
import os
from pathlib import Path

import ray
from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, field_validator
from ray import serve

from forecheck import Engine, OptionError
from forecheck.files import read_text
from forecheck.server import limits
from forecheck.server.app import create_app
from forecheck.server.guard import Guard

_KEY_VARIABLE = "FORECHECK_API_KEY"
# Ray gives a replica five requests at a time unless told otherwise, and queues the rest without limit. Far above
# the replica's own queue, it holds nothing back: batches fill, /health answers, and a full queue gives our 429.
_ONGOING_BEYOND_QUEUE = 10_000
_DRAIN_SECONDS = 600
# Ray replaces a dead replica only once a check has failed.
_HEALTH_CHECK_SECONDS = 2


class Arguments(BaseModel):
    """What `serve run` takes as name=value. Ray converts the strings, and the engine checks its own arguments."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    model: str
    # No default: the machine that deploys need not resemble those that serve.
    cpus: PositiveInt
    gpus: NonNegativeFloat = 0
    replicas: PositiveInt = 1
    draft: str | None = "auto"
    weights: str | None = None
    backend: str = "auto"
    context: int | None = None
    cache_gb: float | None = None
    kv_cache_dtype: str | None = None
    shared_lookup: bool = True
    chat_template: Path | None = None
    name: str | None = None
    api_key: str | None = Field(default_factory=lambda: os.environ.get(_KEY_VARIABLE), repr=False)
    cors_origins: list[str] = []
    max_queue: PositiveInt = limits.QUEUE

    @field_validator("draft")
    @classmethod
    def _read_none(cls, draft: str | None) -> str | None:
        return None if draft and draft.lower() == "none" else draft

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split(cls, origins: object) -> object:
        return origins.split(",") if isinstance(origins, str) else origins


def app(arguments: Arguments) -> serve.Application:
    # Refuses a bad key or origin here, and not after each replica has loaded its model.
    Guard(arguments.api_key, arguments.cors_origins)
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
        # Asked of Ray, since a config file may override what `app` reserved.
        reserved = ray.get_runtime_context().get_assigned_resources()  # type: ignore[no-untyped-call]
        engine = Engine(
            **arguments.model_dump(
                include={
                    "model",
                    "draft",
                    "weights",
                    "backend",
                    "context",
                    "cache_gb",
                    "kv_cache_dtype",
                    "shared_lookup",
                }
            ),
            chat_template=read_text(arguments.chat_template, OptionError) if arguments.chat_template else None,
            threads=max(1, int(reserved.get("CPU", 0))),
            device=None if reserved.get("GPU") else "cpu",
        )
        logging.getLogger("ray.serve").info("Loaded %s", engine.info)
        return create_app(
            engine,
            name=arguments.name,
            api_key=arguments.api_key or os.environ.get(_KEY_VARIABLE),
            cors_origins=arguments.cors_origins,
            max_queue=arguments.max_queue,
        )
