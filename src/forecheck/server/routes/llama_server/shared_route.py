"""`/completions`, which is llama-server's own route, and also OpenAI's for a client whose address lacks `/v1`."""

from collections.abc import Mapping

from forecheck import Chunk
from forecheck.server.parsing.body import Json
from forecheck.server.routes.handler import RouteHandler
from forecheck.server.routes.llama_server.completion import CompletionHandler
from forecheck.server.routes.llama_server.results import ResultBuilder
from forecheck.server.routes.openai.completions import CompletionsHandler
from forecheck.server.state.served_model import ServedModel


def completions_handler(served: ServedModel, body: Json) -> RouteHandler:
    """A request with llama-server's own features gets llama-server's reply. Any other gets both APIs' fields."""
    asks_for_more = body.get("n_cmpl") not in (None, 1) or body.get("t_max_predict_ms") not in (None, 0, -1)
    is_native = asks_for_more or body.get("n_indent") or body.get("response_fields")
    return CompletionHandler(served, body) if is_native else _CombinedHandler(served, body)


class _CombinedHandler(CompletionsHandler):
    """Replies with both llama-server's fields and OpenAI's, which do not clash.

    The APIs differ in the default token limit, a stream's `[DONE]` and the reply to a batch. llama-server's rules apply
    to a request without `model` and `max_tokens`, since OpenAI's clients must name a model.
    """

    def __init__(self, served: ServedModel, body: Json) -> None:
        self._is_native = body.get("model") is None and body.get("max_tokens") is None
        if self._is_native:
            self.default_max_tokens, self.sends_done = None, False
        super().__init__(served, body)
        self._results = ResultBuilder(served, self._is_prefill_only)

    def full_reply(self, answers: Mapping[int, list[Chunk]]) -> Json | list[Json]:
        results = (self._results.complete(index, answers[index]) for index in range(self.num_answers))
        if self.num_answers == 1:
            return next(results) | self.reply(answers)
        return list(results) if self._is_native else self.reply(answers)

    def events(self, index: int, chunks: list[Chunk]) -> list[Json]:
        choice, part = self.choice(index, chunks), self._results.partial(index, chunks)
        events = [part | self.event_with(choice | {"finish_reason": None})]
        if chunks[-1].finish_reason:
            closing = self.event_with(choice | {"text": "", "logprobs": None})
            events.append(self._results.final(index, chunks[-1]) | closing)
        return events
