"""One of the server's models: its name, its defaults, and its engine while that is loaded."""

import time
from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic_core import to_json

from forecheck import Engine, ForecheckError, PulledModel
from forecheck.server import limits
from forecheck.server.body import Json
from forecheck.server.logprobs import Speller
from forecheck.server.names import ModelName
from forecheck.server.repeat_penalty import with_engine_penalty


class Served:
    """It can describe its model without loading it. `defaults` are options for the requests that leave them out."""

    def __init__(
        self, name: ModelName, pulled: PulledModel, load: Callable[[], Engine], defaults: Json | None = None
    ) -> None:
        self.name, self.is_called = name.shown, name.matches
        self.defaults, self._load = defaults or {}, load
        self.source, self.weights, self.context = pulled.model, pulled.weights, pulled.context
        self.model_info, self.memory_bytes = pulled.model_info, pulled.memory_bytes
        self.created = int(time.time())
        self.created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.created))
        self.loaded: Engine | None = None
        self._speller: Speller | None = None

    @classmethod
    def around(cls, engine: Engine, name: ModelName, defaults: Json | None = None) -> Self:
        """For a server's only model, which is never unloaded."""
        info = engine.info
        known = {field: getattr(info, field) for field in ("model", "weights", "context", "draft", "draft_note")}
        pulled = PulledModel(**known, memory_bytes=0, model_info=engine.model_info)
        served = cls(name, pulled, lambda: engine, defaults)
        served.load()
        return served

    @property
    def engine(self) -> Engine:
        if not (engine := self.loaded):
            raise ForecheckError(f"{self.name} is not loaded.")
        return engine

    @property
    def speller(self) -> Speller:
        return self._speller or Speller(self.engine)

    @property
    def sampling_defaults(self) -> Json:
        return {**self.model_info.sampling_defaults, **self.defaults}

    def load(self) -> None:
        """Blocks. It also refuses defaults that this model cannot take."""
        if self.loaded:
            return
        engine = self._load()
        try:
            engine.encode([0], **self.completed([0], {}))
        except ForecheckError:
            engine.close()
            raise
        self.weights, self.context, self.model_info = engine.info.weights, engine.info.context, engine.model_info
        self._speller, self.loaded = Speller(engine), engine

    def detach(self) -> Engine:
        """The engine, for the caller to close."""
        engine, self.loaded, self._speller = self.engine, None, None
        return engine

    def completed(self, prompt: Any, options: Mapping[str, Any]) -> Json:
        """With the defaults. Those for the chat template go one by one, and only to a conversation."""
        given = {name: value for name, value in options.items() if value is not None}
        merged = self.defaults | with_engine_penalty(given, self.sampling_defaults)
        is_chat = isinstance(prompt, list) and any(isinstance(first, dict) for first in prompt[:1])
        variables = self.defaults.get("template_options", {}) if is_chat else {}
        return merged | {"template_options": variables | (options.get("template_options") or {}) or None}

    def encode(self, prompt: Any, **options: Any) -> list[int]:
        """For counting, so the prompt need not fit the context. Tokenising takes 150 bytes of memory for each."""
        is_large = len(to_json(prompt)) > limits.COUNTED_BYTES
        return self.engine.encode(prompt, must_fit=is_large, **self.completed(prompt, options))
