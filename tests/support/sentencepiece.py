"""A tokenizer in the manner of Llama 2: spaces become a mark, and unknown characters become bytes."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.models import SPECIALS


def sentencepiece_tokenizer():
    merges = [("▁", "h"), ("▁", "w"), ("l", "o"), ("▁", "▁")]
    spellings = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁helowrd", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({spelling: i for i, spelling in enumerate(spellings)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer
