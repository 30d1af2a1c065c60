"""Prompts for filling in the middle of a file, in llama.cpp's layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from tokenizers import Tokenizer

from forecheck.checkpoints.infill_tokens import infill_tokens
from forecheck.errors import PromptError
from forecheck.text.encoding import require_unicode, start_tokens
from forecheck.text.special_escaping import SpecialTokenEscaper


@dataclass(frozen=True)
class Infill:
    """A fill-in-the-middle prompt, which asks for the text between `prefix` and `suffix`."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # the names and texts of other files, as context

    def __post_init__(self) -> None:
        are_pairs = isinstance(self.files, list | tuple) and all(
            isinstance(file, list | tuple) and len(file) == 2 for file in self.files
        )
        if not are_pairs or not all(isinstance(text, str) for text in chain([self.prefix, self.suffix], *self.files)):
            raise PromptError("An Infill takes two strings, and a list of files that are each a name and a text.")


class InfillEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.tokens = tokenizer, infill_tokens(tokenizer)

    def encode(self, infill: Infill, context: int | None) -> list[int]:
        if not (tokens := self.tokens):
            raise PromptError(
                "This model has no tokens for filling in the middle, so it takes no suffix.", param="suffix"
            )
        escape = self._escaper.escape_all
        text = f"{tokens.repository}myproject\n" if tokens.repository and tokens.file else ""
        for name, body in escape(infill.files):
            text += f"{tokens.file}{name}\n{body}" if tokens.file else f"\n\n--- snippet ---\n\n{body}"
        text += f"{tokens.file}filename\n" if tokens.file else ""
        text += tokens.prefix + escape(infill.prefix) + tokens.suffix + escape(infill.suffix) + tokens.middle
        return start_tokens(self._tokenizer) + self._escaper.encode(require_unicode(text, "The prompt"), context)

    @cached_property
    def _escaper(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(self._tokenizer, self.tokens or ())
