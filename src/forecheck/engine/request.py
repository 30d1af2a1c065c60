"""The state of one answer in progress."""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from forecheck.backends.cached_text import CachedText
from forecheck.drafting.planner import Planner
from forecheck.drafting.tree import Guess
from forecheck.engine.answer import Answer
from forecheck.engine.results import Chunk, Stats
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.sampler import Sampler, Verdict


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    cache: CachedText  # the target's
    planner: Planner
    penalties: Penalties
    sampler: Sampler
    answer: Answer
    lossy: bool
    cached_tokens: int
    chunks: deque[Chunk] = field(default_factory=deque)  # written, and not yet read

    target_passes: int = 0
    drafted: int = 0
    accepted: int = 0
    draft_seconds: float = 0.0
    started: float = field(default_factory=time.perf_counter)
    first_token_time: float = 0.0

    def write(self, verdict: Verdict, checked: Mapping[int, Guess]) -> None:
        """Adds the target's token. `checked` has the guesses at it, likeliest first."""
        token = verdict.token
        guess, likeliest = checked.get(token), next(iter(checked.values()), None)
        discarded = likeliest.checked_chain() if likeliest and not guess else []
        now = time.perf_counter()
        if not self.answer.length:
            self.first_token_time = now
        self.tokens.append(token)
        self.accepted += guess is not None
        text = self.answer.push(token)
        self.chunks.append(
            Chunk(
                text=text,
                token_id=token,
                origin=guess.origin if guess else "target",
                discarded=tuple(wrong.token for wrong in discarded),
                logprob=verdict.logprob,
                finish_reason=self.answer.finish_reason,
                stats=self._stats(now) if self.answer.finish_reason else None,
            )
        )

    def _stats(self, now: float) -> Stats:
        return Stats(
            prompt_tokens=len(self.tokens) - self.answer.length,
            cached_tokens=self.cached_tokens,
            generated_tokens=self.answer.length,
            target_passes=self.target_passes,
            drafted=self.drafted,
            accepted=self.accepted,
            prefill_seconds=self.first_token_time - self.started,
            decode_seconds=now - self.first_token_time,
            draft_seconds=self.draft_seconds,
            lossy=self.lossy,
        )
