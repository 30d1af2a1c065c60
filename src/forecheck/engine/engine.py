"""The public face of the engine."""

from collections.abc import Generator, Iterable
from typing import Unpack

from forecheck import checks
from forecheck.drafting.costs import CostCurve
from forecheck.engine import loop
from forecheck.engine.loading import ModelName, load_models
from forecheck.engine.opening import open_request
from forecheck.engine.options import Options, Settings, check_options
from forecheck.engine.results import Chunk, EngineInfo, Result
from forecheck.errors import ContextLengthError
from forecheck.text.prompts import Prompt, PromptEncoder


class Engine:
    """A language model that writes faster by checking guesses, and writes what it would have alone.

    Args:
        model: A Hugging Face Hub id, a folder, a GGUF file, or "hub/repo:file.gguf".
        draft: A smaller model with the same tokenizer, "auto" to pick one, or None for no draft model.
        weights: "q8_0" (the default), "q4_0", "bf16", "f16" or "f32". A GGUF file runs as stored.
            PyTorch takes the last three, and by default the stored type if the device suits it.
        backend: "native", "torch", or "auto", which takes PyTorch for a GPU or for a model that is not native.
        device: "cpu", "cuda", "cuda:N" or "mps". By default a GPU, if PyTorch is installed and finds one.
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
        self._models = load_models(model, draft, weights, backend, device, threads, context)
        self._checkpoint = checkpoint = self._models.checkpoint
        self._encoder = PromptEncoder(
            checkpoint.tokenizer, checkpoint.chat_template, checkpoint.named_tokens, self._models.vocab_size
        )

    @property
    def info(self) -> EngineInfo:
        return self._models.info

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """The whole answer to a string, a list of token ids or a list of chat messages."""
        return Result.from_chunks(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Chunk, None, None]:
        """The answer, token by token. Bad input raises here, and closing the generator cancels."""
        settings = check_options(options, self._checkpoint.sampling_defaults, self._models.vocab_size)
        tokens = self.encode(prompt)
        if len(tokens) >= self.info.context:
            raise ContextLengthError(
                f"The prompt has {len(tokens)} tokens, and the context holds {self.info.context}, the answer "
                "included. Shorten the prompt, or raise the context if the model allows."
            )
        return self._answer(tokens, settings)

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that the model would read for this prompt."""
        return self._encoder.encode(prompt)

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of these tokens, special ones included."""
        if not isinstance(token_ids, Iterable):
            raise checks.refusal("token_ids", "a list of ids", token_ids)
        last = self._models.vocab_size - 1
        checked = [checks.integer("A token id", token, 0, last) for token in token_ids]
        return str(self._checkpoint.tokenizer.decode(checked, skip_special_tokens=False))

    def clear_cache(self) -> None:
        """Forgets earlier requests and their timings, so that the next one starts cold."""
        for caches in filter(None, [self._models.target, self._models.draft]):
            caches.clear()
            caches.costs = CostCurve()

    def _answer(self, tokens: list[int], settings: Settings) -> Generator[Chunk, None, None]:
        with open_request(self._models, tokens, settings) as request:
            while not request.answer.finish_reason:
                loop.step(self._models.target, [request])
                while request.chunks:
                    yield request.chunks.popleft()
