"""What an engine derives from its tokenizer once for all requests: prompt encoders, tags and grammar compilers."""

import threading
from collections.abc import Collection
from functools import cache, cached_property
from typing import TYPE_CHECKING

from forecheck import checks
from forecheck.drafting.proposers.draft_model import LoadedDraft
from forecheck.models.checkpoint import Checkpoint
from forecheck.models.vision.tower import Tower
from forecheck.text.chat.encoder import ChatEncoder
from forecheck.text.chat.model_templates import model_templates
from forecheck.text.closing_tokens import closing_tokens
from forecheck.text.draft_prompts import DraftPrompts
from forecheck.text.prompts import PromptEncoder
from forecheck.text.structured.constraint import GrammarConstraint
from forecheck.text.structured.markup import TOKEN_MARK, AnswerFormat, Markup, unmarked
from forecheck.text.structured.settings import StructureOptions
from forecheck.text.token_bytes import TokenBytes

if TYPE_CHECKING:
    from forecheck.text.structured.compiler import GrammarCompiler


class TextProcessor:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int, draft: LoadedDraft | None) -> None:
        tokenizer = checkpoint.tokenizer
        self.encoder = prompt_encoder(checkpoint, vocab_size)
        self.draft_prompts = None
        self._translated: tuple[Checkpoint, PromptEncoder] | None = None
        if draft and draft.translator:
            encoder = prompt_encoder(draft.checkpoint, draft.runner.backend.vocab_size)
            self.draft_prompts = DraftPrompts(encoder, draft.translator)
            self._translated = draft.checkpoint, encoder
        self.bytes = TokenBytes(tokenizer)
        self._tags_in = cache(self._find_tags)
        self._closed_by_tokens = cache(lambda markup: markup.closed_by_tokens(self._added_tokens))
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._compilers: dict[Markup, GrammarCompiler] = {}
        self._lock = threading.Lock()

    @cached_property
    def closing_tokens(self) -> tuple[Collection[int], Collection[int]]:
        """The tokens that close a message: the target's, and those of a draft with another tokenizer."""

        def find(checkpoint: Checkpoint, encoder: PromptEncoder) -> set[int]:
            return closing_tokens(checkpoint.tokenizer, encoder) | checkpoint.end_tokens

        return find(self._checkpoint, self.encoder), find(*self._translated) if self._translated else ()

    def answer_format(self, answer_format: AnswerFormat) -> AnswerFormat:
        """The answer format as an answer's grammar and parser need it, with closing tags known by their tokens."""
        return answer_format._replace(markup=self._closed_by_tokens(answer_format.markup))

    def spelled_tags(self, structure: StructureOptions, answer_format: AnswerFormat) -> dict[int, str]:
        """The tokens that an answer's grammar or parser knows as tags, and their spellings there."""
        markup = answer_format.markup
        marks = markup.marks() if structure.needs_grammar else markup.text_marks(answer_format.thinking != "never")
        return self._tags_in(*marks)

    def thought_closing(self, answer_format: AnswerFormat) -> list[int]:
        closing = unmarked(answer_format.markup.thought[1])
        return list(self._checkpoint.tokenizer.encode(closing, add_special_tokens=False).ids)

    def constraint(
        self, structure: StructureOptions, answer_format: AnswerFormat, end_tokens: Collection[int]
    ) -> GrammarConstraint | None:
        if not structure.needs_grammar:
            return None
        from forecheck.text.structured.compiler import GrammarCompiler  # Importing llguidance is slow.

        with self._lock, checks.argument(structure.grammar_option):
            if answer_format.markup not in self._compilers:
                tags = self._tags_in(*answer_format.markup.marks())
                silent = (self.bytes.specials.keys() - tags.keys()) | self._checkpoint.end_tokens
                self._compilers[answer_format.markup] = GrammarCompiler(
                    self._checkpoint.tokenizer, self._vocab_size, silent, tags
                )
        return self._compilers[answer_format.markup].compile(structure, answer_format, end_tokens)

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        return {token.content: i for i, token in self._checkpoint.tokenizer.get_added_tokens_decoder().items()}

    def _find_tags(self, *marks: str) -> dict[int, str]:
        text = "\n".join(marks)
        specials = {i: spelling for i, spelling in self.bytes.specials.items() if spelling in text}
        return specials | {i: TOKEN_MARK + tag for tag, i in self._added_tokens.items() if TOKEN_MARK + tag in text}


def prompt_encoder(checkpoint: Checkpoint, vocab_size: int) -> PromptEncoder:
    tokenizer, chat = checkpoint.tokenizer, None

    def open_tower() -> tuple[Tower, int]:
        tower = checkpoint.tower_files.tower
        token = tokenizer.token_to_id(tower.image_token) or 0
        return tower, token if token < vocab_size else 0  # An image's rows need no row of the embedding.

    if templates := model_templates(checkpoint):
        chat = ChatEncoder(
            tokenizer,
            *templates,
            end_tokens=checkpoint.end_tokens,
            opening=checkpoint.opening_messages,
            drops_old_reasoning=checkpoint.ollama_chat is not None and checkpoint.ollama_chat.drops_old_reasoning,
            open_tower=open_tower,
        )
    return PromptEncoder(tokenizer, chat, vocab_size)
