"""Builds a SentencePiece BPE tokenizer (Llama 2, Mistral, Gemma) from GGUF's token scores, or Gemma 4's merges."""

from typing import Any

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from forecheck.checkpoints.gguf.byte_level import bpe_with_stored_merges
from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.source import damaged

SPACE = "▁"
# A limit on the sum of squared token lengths, which is the cost of finding the merges. Gemma needs a sixth of it.
_MAX_WORK = 1 << 26


def build(
    metadata: Metadata, ids: dict[str, int], types: NDArray[Any], unknown: str | None, has_merges: bool
) -> Tokenizer:
    options: dict[str, Any] = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    if has_merges:
        tokenizer = Tokenizer(bpe_with_stored_merges(metadata, ids, **options))
    else:
        tokenizer = Tokenizer(models.BPE(ids, _merges(metadata, ids, types), **options))
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    normalizing: list[normalizers.Normalizer] = []
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, False):
        normalizing.append(normalizers.NFC())
    scheme = _prepend_scheme(metadata, ids, has_merges)
    if scheme != "never":
        decoding.append(decoders.Strip(" ", 1, 0))
    if scheme in ("first", "always"):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    else:
        normalizing += [normalizers.Prepend(SPACE)] if scheme is None else []
        normalizing.append(normalizers.Replace(" ", SPACE))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _prepend_scheme(metadata: Metadata, ids: dict[str, int], has_merges: bool) -> str | None:
    """Which runs of text get a leading space. None is Llama 2's way: all, even one that has a space already.

    Mistral's later tokenizers leave the space after a special token to the template. Older files do not
    record that, and are known by their instruction marker.
    """
    if not has_merges and not metadata.get("tokenizer.ggml.add_space_prefix", bool, True):
        return "never"
    if (key := "tokenizer.ggml.metaspace.prepend_scheme") in metadata.values:
        if (scheme := metadata.get(key, str)) not in ("never", "first", "always"):
            raise metadata.unsupported(key)
        return scheme
    if has_merges:
        return "never"
    return "first" if "[INST]" in ids or " [INST]" in metadata.get("tokenizer.chat_template", str, "") else None


def _merges(metadata: Metadata, ids: dict[str, int], types: NDArray[Any]) -> list[tuple[str, str]]:
    """Every way to join two tokens into a third, the best score first.

    Among equals SentencePiece joins the leftmost pair, which makes a run of spaces grow from its left end.
    """
    spellings = sorted(ids, key=ids.__getitem__)
    lengths = np.fromiter(map(len, spellings), np.int64, len(spellings))
    if lengths @ lengths > _MAX_WORK:
        raise damaged(metadata.path, f"its tokens are up to {lengths.max():,} characters long")
    scores = _scores(metadata, spellings, types)
    joinable = np.flatnonzero(np.isin(types, (TokenType.NORMAL, TokenType.USER_DEFINED)))
    ranked = joinable[np.lexsort((-lengths[joinable], -scores[joinable]))]
    return [
        (left, right)
        for spelling in map(spellings.__getitem__, ranked.tolist())
        for cut in range(len(spelling) - 1, 0, -1)
        if (left := spelling[:cut]) in ids and (right := spelling[cut:]) in ids
    ]


def _scores(metadata: Metadata, spellings: list[str], types: NDArray[Any]) -> NDArray[np.float64]:
    stored = metadata.numbers("tokenizer.ggml.scores", len(metadata.strings("tokenizer.ggml.tokens")))
    scores = stored[: len(spellings)].astype(np.float64)
    if len(np.unique(scores[types == TokenType.NORMAL])) == 1:
        # A file made from tokenizer.json alone has no scores. Ids follow them, but for runs of spaces, which rank last.
        scores = -np.array(
            [i if spelling.strip(SPACE) else len(spellings) for i, spelling in enumerate(spellings)], float
        )
    # SentencePiece matches user-defined tokens before any merge. The converter overwrites their scores.
    scores[types == TokenType.USER_DEFINED] = np.inf
    return scores
