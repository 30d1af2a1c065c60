"""The routes of embedding models and rerankers: OpenAI's, Ollama's two, and the rerank route of Jina and Cohere."""

import base64
import time
from abc import abstractmethod
from collections.abc import Awaitable, Mapping
from typing import Any, Generic, Literal, TypeVar

from forecheck import Chunk, ContextLengthError, Embeddings, ModelInfo, RankedDocument
from forecheck.server import limits
from forecheck.server.errors import ApiError
from forecheck.server.parsing.body import Json
from forecheck.server.parsing.fields import RequestBody
from forecheck.server.parsing.types import Integer, JsonModel, ListOf
from forecheck.server.routes.handler import RouteHandler
from forecheck.server.state.served_model import ServedModel

_Result = TypeVar("_Result", bound=Embeddings | list[RankedDocument])
# The names that Cohere's and NVIDIA's clients have for the two kinds of text.
_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}


class _PoolingHandler(RouteHandler, Generic[_Result]):
    def __init__(self, served: ServedModel, body: Json) -> None:
        super().__init__(served, [], {}, 1, streamed=False)
        self._started = time.perf_counter_ns()
        try:
            self._job = self.start(body)
        except ContextLengthError as error:  # The usual wording speaks of an answer, and names no text.
            raise ApiError(str(error), code="context_length_exceeded") from None

    @abstractmethod
    def start(self, body: Json) -> Awaitable[_Result]:
        """Validates the request and tokenises its texts."""

    async def compute(self) -> int:
        self._result = await self._job
        return self.prompt_tokens(self._result)

    def prompt_tokens(self, result: Embeddings | list[RankedDocument]) -> int:
        return result.prompt_tokens if isinstance(result, Embeddings) else sum(each.prompt_tokens for each in result)

    def full_reply(self, answers: Mapping[int, list[Chunk]]) -> Json:
        return self.reply(self._result)

    @abstractmethod
    def reply(self, result: _Result) -> Json: ...


class _EmbeddingsRequest(RequestBody):
    model: str | None = None
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = None
    prompt_name: str | None = None
    input_type: str | None = None
    truncate: bool = False


class EmbeddingsHandler(_PoolingHandler[Embeddings]):
    def start(self, body: Json) -> Awaitable[Embeddings]:
        request = self._request = _EmbeddingsRequest.parse(body)
        if not (texts := [request.input] if isinstance(request.input, str) else request.input):
            raise ApiError("input is an empty list. Give a text, or a list of texts.", "input")
        return self.served.engine.aembed(
            _checked_texts(texts),
            prompt_name=request.prompt_name or _INPUT_TYPES.get(request.input_type or "", request.input_type),
            dimensions=request.dimensions,
            truncate=request.truncate,
        )

    def reply(self, result: Embeddings) -> Json:
        is_base64 = self._request.encoding_format == "base64"
        vectors = (base64.b64encode(each).decode() if is_base64 else each.tolist() for each in result.vectors)
        data = ({"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors))
        usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
        return {"object": "list", "data": data, "model": self.served.name, "usage": usage}


class _OllamaRequest(RequestBody):
    """`options` holds a chat's sampling settings in many clients, and none of those affects a vector."""

    model: str | None = None
    keep_alive: Any = None
    options: dict[str, Any] = {}


class _OllamaEmbedRequest(_OllamaRequest):
    input: str | list[Any] = []
    dimensions: Integer | None = None
    truncate: bool = True


class OllamaEmbedHandler(_PoolingHandler[Embeddings]):
    """As in Ollama, vectors have the length 1, and a long text is cut unless the request says otherwise."""

    def start(self, body: Json) -> Awaitable[Embeddings]:
        request = _OllamaEmbedRequest.parse(body)
        texts = [request.input] if request.input and isinstance(request.input, str) else list(request.input)
        dimensions = min(request.dimensions or 0, self.served.model_info.dimensions or 0) or None
        return self.served.engine.aembed(
            _checked_texts(texts), dimensions=dimensions, normalize=True, truncate=request.truncate
        )

    def reply(self, result: Embeddings) -> Json:
        reply = {"model": self.served.name, "embeddings": (vector.tolist() for vector in result.vectors)}
        durations = {"total_duration": time.perf_counter_ns() - self._started, "load_duration": 0}
        return reply | durations | {"prompt_eval_count": result.prompt_tokens}


class _OllamaEmbeddingsRequest(_OllamaRequest):
    prompt: str = ""


class OllamaEmbeddingsHandler(_PoolingHandler[Embeddings]):
    """Ollama's older route, for one text. Indexes that were built on it rely on the length of its vectors."""

    def start(self, body: Json) -> Awaitable[Embeddings]:
        prompt = _OllamaEmbeddingsRequest.parse(body).prompt
        normalize = False if _is_raw_in_ollama(self.served.model_info) else None
        return self.served.engine.aembed([prompt] if prompt else [], normalize=normalize)

    def reply(self, result: Embeddings) -> Json:
        return {"embedding": iter(result.vectors.ravel().tolist())}


def _is_raw_in_ollama(model: ModelInfo) -> bool:
    """Whether `/api/embeddings` leaves out the normalising: for nomic-bert, and for a BERT without WordPiece."""
    is_bert = model.architecture in ("bert", "roberta", "xlm-roberta")
    return model.architecture == "nomic_bert" or (is_bert and model.named_tokens.get("sep_token") != "[SEP]")


class _Document(JsonModel):
    text: str


class _RerankRequest(RequestBody):
    model: str | None = None
    query: str
    documents: ListOf[str | _Document]
    top_n: Integer | None = None
    return_documents: bool = True
    truncate: bool = False


class RerankHandler(_PoolingHandler[list[RankedDocument]]):
    def start(self, body: Json) -> Awaitable[list[RankedDocument]]:
        request = self._request = _RerankRequest.parse(body)
        if (request.top_n or 0) < 0:
            raise ApiError("top_n must not be negative.", "top_n")
        texts = [each if isinstance(each, str) else each.text for each in _within_limit(request.documents)]
        return self.served.engine.arerank(request.query, texts, truncate=request.truncate)

    def reply(self, result: list[RankedDocument]) -> Json:
        results = [
            {"index": each.index, "relevance_score": each.score}
            | ({"document": {"text": each.document}} if self._request.return_documents else {})
            for each in result[: self._request.top_n or None]
        ]
        tokens = self.prompt_tokens(result)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": self.id, "object": "list", "model": self.served.name, "results": results, "usage": usage}


def _checked_texts(texts: list[Any]) -> list[Any]:
    # LangChain sends the ids of OpenAI's tokenizer by default, which this model would read as other words.
    if any(isinstance(text, list | int) for text in _within_limit(texts)):
        message = "Send input as text, not as token ids. In LangChain, set check_embedding_ctx_length=False."
        raise ApiError(message, "input")
    return texts


def _within_limit(texts: list[Any]) -> list[Any]:
    if len(texts) > limits.TEXTS:
        raise ApiError(f"The request has {len(texts)} texts, and the limit is {limits.TEXTS}. Send them in parts.")
    return texts
