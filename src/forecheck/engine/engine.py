"""The public face of the engine."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Unpack

from forecheck import checks
from forecheck.drafting.chain import ChainPlanner
from forecheck.drafting.model import ModelDrafter
from forecheck.engine import loop
from forecheck.engine.answer import Answer
from forecheck.engine.loading import ModelName, load_models
from forecheck.engine.options import Options, Settings, check_options
from forecheck.engine.request import Request
from forecheck.engine.results import Chunk, EngineInfo, Result, join_chunks
from forecheck.errors import ContextLengthError
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.rules import Match
from forecheck.text.detokenizer import Detokenizer
from forecheck.text.prompts import Prompt, PromptEncoder
from forecheck.text.stops import StopScanner


class Engine:
    """A language model that writes faster by checking guesses, and writes what it would have alone.

    Args:
        model: A Hugging Face Hub id or a local folder.
        draft: A smaller model with the same tokenizer, "auto" to pick one, or None for no draft model.
        weights: "q8_0" (the default), "q4_0", "bf16", "f16" or "f32".
        backend: "auto" or "native".
        device: "cpu".
        threads: By default, one for each core that this process may use.
        context: The most tokens in a prompt and its answer. By default the model's own, if it fits.
    """

    def __init__(
        self,
        model: ModelName,
        draft: ModelName | None = "auto",
        *,
        weights: str | None = None,
        backend: str = "auto",
        device: str | None = None,
        threads: int | None = None,
        context: int | None = None,
    ) -> None:
        checks.choice("backend", backend, ["auto", "native"])
        checks.choice("device", "cpu" if device is None else device, ["cpu"])
        self._models = load_models(model, draft, weights, threads, context)
        self._checkpoint = checkpoint = self._models.checkpoint
        self._encoder = PromptEncoder(
            checkpoint.tokenizer, checkpoint.chat_template, checkpoint.named_tokens, checkpoint.config.vocab_size
        )

    @property
    def info(self) -> EngineInfo:
        return self._models.info

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """The whole answer to a string, a list of token ids or a list of chat messages."""
        return join_chunks(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Chunk, None, None]:
        """The answer, token by token. Bad input raises here, and closing the generator cancels."""
        settings = check_options(options, self._checkpoint.sampling_defaults, self._checkpoint.config.vocab_size)
        tokens = self.encode(prompt)
        if len(tokens) >= self.info.context:
            raise ContextLengthError(
                f"The prompt has {len(tokens)} tokens, and the context holds {self.info.context}, the answer "
                "included. Shorten the prompt, or raise the context if the model allows."
            )
        return self._decode(tokens, settings)

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that the model would read for this prompt."""
        return self._encoder.encode(prompt)

    def clear_cache(self) -> None:
        """Frees what is kept of the last request, so that the next one starts cold."""
        self._models.target.clear()
        if self._models.draft:
            self._models.draft.clear()

    def _decode(self, tokens: list[int], settings: Settings) -> Generator[Chunk, None, None]:
        with self._open_request(tokens, settings) as request:
            while not request.answer.finish_reason:
                loop.step(self._models.target.backend, [request])
                while request.chunks:
                    yield request.chunks.popleft()

    @contextmanager
    def _open_request(self, tokens: list[int], settings: Settings) -> Iterator[Request]:
        models, checkpoint = self._models, self._checkpoint
        penalties = Penalties(settings.sampling, tokens, checkpoint.config.vocab_size)
        rule = Match(settings.sampling, settings.seed)
        room = self.info.context - len(tokens)
        answer = Answer(
            Detokenizer(checkpoint.tokenizer, tokens),
            StopScanner(settings.stops),
            end_tokens=() if settings.ignore_eos else checkpoint.end_tokens,
            limit=min(room, settings.max_tokens or room),
        )
        with ExitStack() as borrowed:
            cache = borrowed.enter_context(models.target.borrow())
            cache.rewind_for(tokens)
            model = None
            if models.draft and settings.chain_length != 0:
                draft_cache = borrowed.enter_context(models.draft.borrow())
                model = ModelDrafter(draft_cache, models.draft_context, penalties, rule)
            planner = ChainPlanner(4 if settings.chain_length is None else settings.chain_length, model)
            yield Request(
                tokens, cache, planner, penalties, rule, answer, settings.logprobs, cached_tokens=len(cache.tokens)
            )
