"""What an engine works out from its tokenizer once, for all its requests."""

import threading
from collections.abc import Collection
from functools import cache, cached_property
from typing import TYPE_CHECKING

from forecheck import checks
from forecheck.engine.loading.loader import Draft
from forecheck.models.checkpoint import Checkpoint
from forecheck.text.chat.encoder import ChatEncoder
from forecheck.text.closing_tokens import closing_tokens
from forecheck.text.draft_prompts import DraftPrompts
from forecheck.text.prompts import PromptEncoder
from forecheck.text.structured.constraint import Constraint
from forecheck.text.structured.markup import Dialect, Markup
from forecheck.text.structured.settings import Structure
from forecheck.text.token_bytes import TokenBytes

if TYPE_CHECKING:
    from forecheck.text.structured.compiler import Compiler


class Texts:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int, draft: Draft | None) -> None:
        tokenizer = checkpoint.tokenizer
        self.encoder = prompt_encoder(checkpoint, vocab_size)
        self.draft_prompts = None
        self._translated: tuple[Checkpoint, PromptEncoder] | None = None
        if draft and draft.translator:
            encoder = prompt_encoder(draft.checkpoint, draft.kv_cache.backend.vocab_size)
            self.draft_prompts = DraftPrompts(encoder, draft.translator)
            self._translated = draft.checkpoint, encoder
        self.bytes = TokenBytes(tokenizer)
        self._specials_in = cache(self._find_specials)
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._compilers: dict[Markup, Compiler] = {}
        self._lock = threading.Lock()

    @cached_property
    def closing_tokens(self) -> tuple[Collection[int], Collection[int]]:
        """The tokens that close a message: the target's, and those of a draft with another tokenizer."""

        def find(checkpoint: Checkpoint, encoder: PromptEncoder) -> set[int]:
            return closing_tokens(checkpoint.tokenizer, encoder) | checkpoint.end_tokens

        return find(self._checkpoint, self.encoder), find(*self._translated) if self._translated else ()

    def spelled_tags(self, structure: Structure, dialect: Dialect) -> dict[int, str]:
        """The special tokens that count as text in an answer, since its grammar or its parser knows them."""
        markup = dialect.markup
        marks = markup.marks() if structure.needs_grammar else markup.text_marks(dialect.thinking != "never")
        return self._specials_in(*marks)

    def constraint(self, structure: Structure, dialect: Dialect, end_tokens: Collection[int]) -> Constraint | None:
        if not structure.needs_grammar:
            return None
        from forecheck.text.structured.compiler import Compiler  # It imports llguidance.

        with self._lock, checks.argument(structure.grammar_option):
            if dialect.markup not in self._compilers:
                silent = self.bytes.specials.keys() - self._specials_in(*dialect.markup.marks()).keys()
                compiler = Compiler(self._checkpoint.tokenizer, self._vocab_size, silent | self._checkpoint.end_tokens)
                self._compilers[dialect.markup] = compiler
        return self._compilers[dialect.markup].compile(structure, dialect, end_tokens)

    def _find_specials(self, *marks: str) -> dict[int, str]:
        text = "\n".join(marks)
        return {i: spelling for i, spelling in self.bytes.specials.items() if spelling in text}


def prompt_encoder(checkpoint: Checkpoint, vocab_size: int) -> PromptEncoder:
    tokenizer, chat = checkpoint.tokenizer, None
    if template := checkpoint.chat_template:
        chat = ChatEncoder(
            tokenizer,
            template,
            checkpoint.named_tokens,
            checkpoint.end_tokens,
            checkpoint.tool_template,
            checkpoint.opening_messages,
        )
    return PromptEncoder(tokenizer, chat, vocab_size)
