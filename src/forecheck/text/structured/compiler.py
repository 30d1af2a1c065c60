"""Compiles grammars with llguidance, for one model's vocabulary."""

import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from cachetools import LRUCache, cached
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from forecheck.errors import OptionError
from forecheck.text.structured.constraint import GrammarConstraint, readable_error
from forecheck.text.structured.grammar import answer_grammar
from forecheck.text.structured.llguidance_schemas import schema_error
from forecheck.text.structured.markup import AnswerFormat, unmarked
from forecheck.text.structured.schemas import types_only
from forecheck.text.structured.settings import StructureOptions
from forecheck.text.token_bytes import TokenBytes

# The default of 2,000 items is too few for an object with 500 optional properties.
_LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)
# llguidance takes a token that begins with this byte for a special one. No UTF-8 text holds it.
_SPECIAL_PREFIX = b"\xff"
# llguidance has the whole of a forced text tokenised anew for every mask, but a pass can use only its start.
_MAX_FORCED_CHARACTERS = 4096
# How many compiled grammars are kept, since agents send the same tools with each request.
_CACHE_SIZE = 4


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, silent: Collection[int], tags: Mapping[int, str] | None = None
    ) -> None:
        """No grammar allows the `silent` tokens as text. `tags` maps tag tokens to their spellings in grammars."""
        self._vocab_size = vocab_size
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, silent, tags or {}))
        self._tokenizer = LLTokenizer(wrapper, slices=LLTokenizer.json_slices())
        # The key is the repr, which unlike == tells 1 from 1.0 and True, and one order of properties from another.
        self._compiled = cached(LRUCache(_CACHE_SIZE), lambda *request: repr(request), threading.Lock())(self._compile)
        self._copy_lock = threading.Lock()  # A matcher serves one thread at a time.

    def compile(
        self, structure: StructureOptions, answer_format: AnswerFormat, end_tokens: Collection[int]
    ) -> GrammarConstraint:
        """A fresh constraint for one answer, which any of `end_tokens` may end."""
        matcher, start, usual = self._compiled(structure, answer_format)
        with self._copy_lock:
            matcher, usual = matcher.deep_copy(), usual and usual.deep_copy()
        name = structure.grammar_option
        constraint = GrammarConstraint(matcher, start, self._vocab_size, end_tokens, name, usual)
        if not constraint.token_mask(()).any():
            raise OptionError(f"No answer can begin under {name}: {constraint.failure}", param=name)
        return constraint

    def _compile(
        self, structure: StructureOptions, answer_format: AnswerFormat
    ) -> tuple[LLMatcher, Callable[[], LLMatcher], LLMatcher | None]:
        """Returns the loose grammar's matcher, a factory for more, and the usual grammar's matcher if it differs."""
        name = structure.grammar_option
        _check_strict(structure)
        # Keywords that each compile alone may be too much together, and only a strict tool may fail a request.
        reduced = [f if f.is_strict else replace(f, parameters=types_only(f.parameters)) for f in structure.functions]
        for functions in [structure.functions] + [reduced] * (reduced != structure.functions):
            write = partial(answer_grammar, replace(structure, functions=functions), answer_format)
            start = partial(self._matcher, grammar := write())
            if not (matcher := start()).is_error():
                usual = write(is_loose=False)
                return matcher, start, None if usual == grammar else self._matcher(usual)
        raise OptionError(f"{name} is invalid or unsupported: {readable_error(matcher.get_error())}", param=name)

    def _matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)


def _check_strict(structure: StructureOptions) -> None:
    for function in structure.functions:
        if function.is_strict and (error := schema_error(function.parameters, is_strict=True)):
            message = f"In tools, the schema of {function.name!r} is invalid or unsupported: {readable_error(error)}"
            raise OptionError(message, param="tools")


class _Vocabulary:
    """The tokenizer as llguidance sees it. Tags are text, and other special tokens have no bytes, so no grammar
    allows them. The EOS token is an extra id, since each request chooses its own end tokens."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, silent: Collection[int], tags: Mapping[int, str]) -> None:
        spelled = TokenBytes(tokenizer)
        if not spelled.is_concatenative:
            raise OptionError(
                "json_schema, grammar and tools need a model whose tokenizer is byte-level BPE or SentencePiece."
            )
        pieces = (b"" if i in silent else tags[i].encode() if i in tags else spelled.of(i) for i in range(vocab_size))
        self.tokens = [b"" if _SPECIAL_PREFIX in piece else piece for piece in pieces] + [_SPECIAL_PREFIX + b"<end>"]
        self.eos_token_id = vocab_size
        self._tokenizer = tokenizer
        self._ids = {piece: i for i, piece in enumerate(self.tokens)}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenises the start of a forced text, which lies inside an answer and must come back byte for byte."""
        text = text.decode()[:_MAX_FORCED_CHARACTERS].encode()
        # SentencePiece adds a space before a text, so the second try gives it a line break to add that to.
        for lead in ("", "\n"):
            ids: list[int] = self._tokenizer.encode(lead + unmarked(text.decode()), add_special_tokens=False).ids
            if (tail := self._matching_suffix(ids, text)) is not None:
                return tail
        return self._greedy_tokenise(text)

    def _matching_suffix(self, ids: list[int], text: bytes) -> list[int] | None:
        """The suffix of `ids` that spells exactly `text`, if there is one."""
        start, end = len(ids), len(text)
        while start and end:
            start -= 1
            piece = self.tokens[ids[start]] if ids[start] < self.eos_token_id else b""
            if not piece or not text.endswith(piece, 0, end):
                return None
            end -= len(piece)
        return None if end else ids[start:]

    def _greedy_tokenise(self, text: bytes) -> list[int]:
        """Tokenises by greedy longest match, for text that the tokenizer would normalise or read as special."""
        ids, start = [], 0
        while start < len(text):
            pieces = (text[start : start + length] for length in range(self._longest, 0, -1))
            if (piece := next(filter(self._ids.__contains__, pieces), None)) is None:
                break
            ids.append(self._ids[piece])
            start += len(piece)
        return ids
