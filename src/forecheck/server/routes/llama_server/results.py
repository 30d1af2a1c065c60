"""The objects in which llama-server reports a completion."""

from collections import Counter

from forecheck import Chunk
from forecheck.server.body import Json
from forecheck.server.served import Served
from forecheck.server.usage import Usage


class Results:
    """It counts the tokens that each answer has sent. A request that `is_silent` only warms the cache."""

    def __init__(self, served: Served, is_silent: bool) -> None:
        self._served, self._is_silent = served, is_silent
        self._counts: Counter[int] = Counter()

    def part(self, index: int, chunks: list[Chunk]) -> Json:
        written = [] if self._is_silent else chunks
        self._counts[index] += len(written)
        part = {
            "index": index,
            "content": "".join(chunk.text for chunk in written),
            "tokens": [chunk.token_id for chunk in written],
            "stop": False,
            "tokens_predicted": self._counts[index],
            "tokens_evaluated": chunks[0].prompt_tokens,
        }
        if written and written[0].logprob:
            part["completion_probabilities"] = self._served.speller.entries_with_ids(written)
        return part

    def whole(self, index: int, chunks: list[Chunk]) -> Json:
        part = self.part(index, chunks)
        return self.ending(index, chunks[-1]) | part | {"stop": True}

    def ending(self, index: int, last: Chunk) -> Json:
        """A stream's last object has no text, since some clients stop reading when they see it."""
        assert last.stats
        kind = "limit" if last.finish_reason == "length" or self._is_silent else "word" if last.stop_reason else "eos"
        return {
            "index": index,
            "content": "",
            "tokens": [],
            "stop": True,
            "tokens_predicted": self._counts[index],
            "tokens_evaluated": last.prompt_tokens,
            **Usage([last.stats], 1).extras(),
            "model": self._served.name,
            "stop_type": kind,
            "stopping_word": last.stop_reason or "",
            "truncated": False,
            "tokens_cached": last.prompt_tokens + self._counts[index],
            "generation_settings": {"n_ctx": self._served.context},
        }
