"""The fill-in-the-middle (FIM) tokens of code models, which can be recognised only by their text."""

from typing import NamedTuple

from tokenizers import Tokenizer

_PARTS = ("prefix", "suffix", "middle")
_FORMS = ("<|fim_%s|>", "<fim_%s>", "<fim-%s>", "<|code_%s|>", "<|%s|>")
_MARKS = [
    *([form % part for part in _PARTS] for form in _FORMS),
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],  # noqa: RUF001
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<PRE>", "<SUF>", "<MID>"],
]
_REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>")
_FILE = ("<|file_sep|>", "<|file_separator|>", "<file_sep>")
_PADDING = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>")


class InfillTokens(NamedTuple):
    """The marker that precedes each part of a FIM prompt. `repository` and `file` are empty if the model lacks them."""

    prefix: str
    suffix: str
    middle: str
    repository: str
    file: str


def infill_tokens(tokenizer: Tokenizer) -> InfillTokens | None:
    marks = next((marks for marks in _MARKS if None not in map(tokenizer.token_to_id, marks)), None)
    others = (
        next((each for each in own if tokenizer.token_to_id(each) is not None), "") for own in (_REPOSITORY, _FILE)
    )
    return InfillTokens(*marks, *others) if marks else None


def file_end_tokens(tokenizer: Tokenizer) -> frozenset[int]:
    """The FIM tokens that must end generation, because the model would continue with another file after them."""
    # The spellings without "|" also occur in vocabularies that merely inherited them, so they count only with FIM.
    spellings = [each for each in (*_REPOSITORY, *_FILE, *_PADDING) if "|" in each or infill_tokens(tokenizer)]
    return frozenset(token for token in map(tokenizer.token_to_id, spellings) if token is not None)
