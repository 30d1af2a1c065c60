"""The state of one answer in progress."""

from dataclasses import dataclass, field

from forecheck.backends.cached_text import CachedText
from forecheck.drafting.guess import Guess
from forecheck.drafting.planner import Planner
from forecheck.engine.decoding.answer import Answer
from forecheck.engine.decoding.tally import Tally
from forecheck.engine.results import Chunk
from forecheck.errors import OptionError
from forecheck.sampling.logprobs import TokenLogprob
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.sampler import Sampler, SamplerOutput


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    cache: CachedText  # the target's, which is empty while the request waits
    planner: Planner
    penalties: Penalties
    sampler: Sampler
    answer: Answer
    tally: Tally
    prompt_top: int | None  # how many best tokens to list with the prompt's logprobs, if those are wanted
    answer_top: int | None  # the same for the answer's logprobs
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # written, and not yet handed over
    error: BaseException | None = None

    @property
    def unread(self) -> int:
        return len(self.tokens) - len(self.cache.tokens)

    @property
    def is_prefilling(self) -> bool:
        return not self.answer.length or self.unread > 1

    @property
    def is_scoring(self) -> bool:
        return self.prompt_top is not None and not self.answer.length

    def reusable(self) -> list[int]:
        """The leading tokens whose logits are not needed, so that a cache may stand in for reading them."""
        if self.is_scoring:
            return self.tokens[: len(self.prompt_logprobs)]
        # Another text may have skipped the last layers at the root's parent, which Gemma's assistant reads.
        rereads_parent = self.answer.length and self.planner.reads_target and self.cache.spec.slack != 0
        return self.tokens[: -2 if rereads_parent else -1]

    def dictated_token(self) -> int | None:
        """The token that must come next whatever the model prefers. It waits for a place where a grammar admits it."""
        token, constraint = self.answer.dictated_token(), self.penalties.constraint
        return token if token is None or not constraint or constraint.admits(self._unrecorded(), token) else None

    def write(self, output: SamplerOutput, place: Guess) -> Guess | None:
        """Adds the target's token after a place of the tree. Returns the checked guess that foresaw it, if any."""
        token = output.token
        guess = next((child for child in place.checked_children() if child.token == token), None)
        discarded = [] if guess else place.shown_chain()
        prompt_logprobs = self.prompt_logprobs if self.is_scoring else None
        self.tally.count_token(guess)
        self.tokens.append(token)
        constraint = self.penalties.constraint
        piece = self.answer.push(token, constraint is not None and constraint.is_complete(self._unrecorded()))
        if self.answer.finish_reason and (boundaries := self.cache.boundaries):
            # The next turn's template may spell the end of this answer with another token than the model did.
            boundaries.ends.add(len(self.tokens) - (token in boundaries.closing_tokens))
        self.chunks.append(
            Chunk(
                text=piece.text,
                reasoning=piece.reasoning,
                tool_calls=tuple(piece.tool_calls),
                token_id=token,
                origin=guess.origin if guess else "target",
                discarded=tuple(wrong.token for wrong in discarded),
                logprob=output.logprob,
                prompt_logprobs=prompt_logprobs,
                prompt_tokens=self.tally.prompt_tokens,
                cached_tokens=self.tally.cached_tokens,
                finish_reason=self.answer.finish_reason,
                stop_reason=self.answer.stop_reason,
                stats=self.tally.stats(self.answer.length) if self.answer.finish_reason else None,
            )
        )
        return guess

    def check_grammar(self) -> None:
        """Raises if it is the grammar that leaves no token to write next."""
        if not (constraint := self.penalties.constraint):
            return
        allowed, place = constraint.allowed(self._unrecorded()), f"after {self.answer.length} tokens of the answer"
        source = "the option grammar" if constraint.option == "grammar" else "json_schema or tools"
        if not allowed.any():
            message = f"The grammar of {source} failed {place}: {constraint.failure}"
            raise OptionError(message, param=constraint.option)
        if allowed[self.penalties.banned].sum() == allowed.sum():
            raise OptionError(
                f"logit_bias bans every token that the grammar of {source} allows {place}.", param="logit_bias"
            )

    def _unrecorded(self) -> list[int]:
        """What this pass has written so far."""
        return self.tokens[len(self.cache.tokens) :]
