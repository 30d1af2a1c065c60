"""`/completions`, which is llama-server's own route, and also OpenAI's for a client whose address lacks `/v1`."""

from collections.abc import Mapping

from forecheck import Chunk
from forecheck.server.body import Json
from forecheck.server.exchange import Exchange
from forecheck.server.routes.llama_server.completion import Completion
from forecheck.server.routes.llama_server.results import Results
from forecheck.server.routes.openai.completions import Completions
from forecheck.server.served import Served


def either_completion(served: Served, body: Json) -> Exchange:
    """A request that only llama-server could serve gets only its shape."""
    asks_for_more = body.get("n_cmpl") not in (None, 1) or body.get("t_max_predict_ms") not in (None, 0, -1)
    is_native = asks_for_more or body.get("n_indent") or body.get("response_fields")
    return Completion(served, body) if is_native else _BothShapes(served, body)


class _BothShapes(Completions):
    """The two protocols' fields do not clash, so each object has both.

    They differ in the default token limit, in a stream's `[DONE]` and in the reply to a batch. Those are llama-server's
    for a request without `model` and `max_tokens`, since OpenAI's clients must name a model.
    """

    def __init__(self, served: Served, body: Json) -> None:
        self._is_native = body.get("model") is None and body.get("max_tokens") is None
        if self._is_native:
            self.default_max_tokens, self.sends_done = None, False
        super().__init__(served, body)
        self._results = Results(served, self._is_silent)

    def whole(self, answers: Mapping[int, list[Chunk]]) -> Json | list[Json]:
        results = (self._results.whole(index, answers[index]) for index in range(self.size))
        if self.size == 1:
            return next(results) | self.reply(answers)
        return list(results) if self._is_native else self.reply(answers)

    def events(self, index: int, chunks: list[Chunk]) -> list[Json]:
        choice, part = self.choice(index, chunks), self._results.part(index, chunks)
        events = [part | self.holding(choice | {"finish_reason": None})]
        if chunks[-1].finish_reason:
            events.append(
                self._results.ending(index, chunks[-1]) | self.holding(choice | {"text": "", "logprobs": None})
            )
        return events
