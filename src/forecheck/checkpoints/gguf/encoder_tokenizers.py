"""Builds the tokenizers of BERT and of XLM-RoBERTa from a GGUF file: WordPiece, and SentencePiece's Unigram."""

import base64
from collections.abc import Collection, Sequence

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.gguf.sentencepiece import SPACE

_CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"


def wordpiece_spellings(stored: Sequence[str], control: Collection[int]) -> list[str]:
    """GGUF marks the piece that begins a word with a space, where BERT marks the others with "##"."""

    def restore(index: int, spelling: str) -> str:
        if spelling.startswith(SPACE):
            return spelling[1:]
        # The first files have no control tokens, and left bracketed ones such as [CLS] alone.
        is_whole = index in control or (spelling.startswith("[") and spelling.endswith("]"))
        return spelling if is_whole else f"##{spelling}"

    return [restore(index, spelling) for index, spelling in enumerate(stored)]


def build_wordpiece(metadata: Metadata, ids: dict[str, int], unknown: str) -> Tokenizer:
    """Earlier files do not say whether text is put in lower case. It is, unless the vocabulary has capitals."""
    is_uncased = not {"The", "A"} & ids.keys()
    lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase", bool, is_uncased)
    strip_accents = metadata.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase)
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=strip_accents, lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def build_unigram(metadata: Metadata, spellings: Sequence[str], unknown: int) -> Tokenizer:
    count = len(metadata.strings("tokenizer.ggml.tokens"))
    scores = metadata.numbers("tokenizer.ggml.scores", count).tolist()
    tokenizer = Tokenizer(models.Unigram(list(zip(spellings, scores, strict=False)), unknown))
    steps = [_character_map(metadata)] if _CHARACTER_MAP in metadata.values else []
    if metadata.get("tokenizer.ggml.remove_extra_whitespaces", bool, False):
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    adds_space = metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always" if adds_space else "never")
    return tokenizer


def _character_map(metadata: Metadata) -> normalizers.Normalizer:
    """SentencePiece's table of Unicode normalisations. Some of Ollama's files spell it in base64."""
    stored = metadata.values[_CHARACTER_MAP]
    try:
        table = (
            stored.tobytes()
            if isinstance(stored, np.ndarray)
            else base64.b64decode("".join(metadata.strings(_CHARACTER_MAP)))
        )
        return normalizers.Precompiled(table)
    except Exception:  # The library raises nothing narrower.
        raise metadata.refusal(_CHARACTER_MAP, "SentencePiece's table") from None
