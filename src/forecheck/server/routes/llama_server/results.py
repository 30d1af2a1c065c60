"""The objects in which llama-server reports a completion."""

from collections import Counter

from forecheck import Chunk
from forecheck.server.output.usage import Usage
from forecheck.server.parsing.body import Json
from forecheck.server.state.served_model import ServedModel


class ResultBuilder:
    """Builds one request's result objects. A request that `is_prefill_only` warms the cache, and gets no tokens."""

    def __init__(self, served: ServedModel, is_prefill_only: bool) -> None:
        self._served, self._is_prefill_only = served, is_prefill_only
        self._counts: Counter[int] = Counter()

    def partial(self, index: int, chunks: list[Chunk]) -> Json:
        return self._result(index, [] if self._is_prefill_only else chunks, chunks[0].prompt_tokens)

    def _result(self, index: int, written: list[Chunk], prompt_tokens: int) -> Json:
        self._counts[index] += len(written)
        part = {
            "index": index,
            "content": "".join(chunk.text for chunk in written),
            "tokens": [chunk.token_id for chunk in written],
            "stop": False,
            "tokens_predicted": self._counts[index],
            "tokens_evaluated": prompt_tokens,
        }
        if written and written[0].logprob:
            part["completion_probabilities"] = self._served.formatter.entries_with_ids(written)
        return part

    def complete(self, index: int, chunks: list[Chunk]) -> Json:
        part = self.partial(index, chunks)
        return self.final(index, chunks[-1]) | part | {"stop": True}

    def final(self, index: int, last: Chunk) -> Json:
        """A stream's last object has no text, since some clients stop reading when they see it."""
        assert last.stats
        is_at_limit = last.finish_reason == "length" or self._is_prefill_only
        return {
            **self._result(index, [], last.prompt_tokens),
            "stop": True,
            **Usage([last.stats], 1).extra_fields(),
            "model": self._served.name,
            "stop_type": "limit" if is_at_limit else "word" if last.stop_reason else "eos",
            "stopping_word": last.stop_reason or "",
            "truncated": False,
            "tokens_cached": last.prompt_tokens + self._counts[index],
            "generation_settings": {"n_ctx": self._served.context},
        }
