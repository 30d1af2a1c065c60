"""Builds a byte-level BPE tokenizer. GGUF stores the merges but only names the pre-tokenizer, whose rules are here."""

from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.source import damaged
from forecheck.errors import ModelError


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # regular expressions that split the text, applied in turn
    ignore_merges: bool = False  # whether a word that is itself a token skips the merges
    nfc: bool = False  # whether text is normalised to NFC, if the file does not say
    adds_bos: bool = False  # whether a BOS token is added, if the file does not say


_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_WORDS = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+"
_SIGNS, _SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = f"{_WORDS}|{_DIGITS}|{_SIGNS}|{_SPACES}"
_QWEN2 = f"{_WORDS}|{_DIGIT}|{_SIGNS}|{_SPACES}"
_QWEN35 = rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = f"{_CASED_WORDS}|{_DIGIT}|{_SIGNS_AND_SLASHES}|{_SPACES}"
_GPT4O = f"(?:{_CASED_WORDS}){_CONTRACTIONS}?|{_DIGITS}|{_SIGNS_AND_SLASHES}|{_SPACES}"
_SEED_CODER = rf"{_WORDS}|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"
_MINICPM5 = f"{_WORDS}|{_NUMBER}|{_SIGNS}|{_SPACES}"
_VIKING = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_ASIAN = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_SIGNS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_LETTERS = (
    "\\s?[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943]+"
)

_DEEPSEEK_V3_ASIAN = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES

_RULES_BY_NAMES = {
    "gpt-2 phi-2 a.x-4.0 mellum trillion granite-docling": _PreTokenizer((_GPT2,)),
    "smollm starcoder refact minerva-7b": _PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": _PreTokenizer((_LLAMA3,), ignore_merges=True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": _PreTokenizer((_LLAMA3,)),
    "glm4 glm5": _PreTokenizer((_LLAMA3,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": _PreTokenizer((_QWEN2,), nfc=True),
    "qwen35": _PreTokenizer((_QWEN35,), nfc=True),
    "mpt olmo": _PreTokenizer((_GPT2,), nfc=True),
    "command-r": _PreTokenizer((_DIGIT, _GPT2), nfc=True),
    "falcon": _PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "megrez kormo": _PreTokenizer((_QWEN2,)),
    "tekken pixtral": _PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4": _PreTokenizer((_GPT4O,)),
    "seed-coder": _PreTokenizer((_SEED_CODER,)),
    "minicpm5": _PreTokenizer((_DIGITS, _MINICPM5), ignore_merges=True),
    "viking": _PreTokenizer((_VIKING, _DIGIT)),
    "deepseek-v3": _PreTokenizer((_DIGITS, _DEEPSEEK_V3_ASIAN, _DEEPSEEK_V3)),
    "deepseek-coder": _PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)),
    "deepseek-llm": _PreTokenizer((r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"\s+$", _DEEPSEEK_ASIAN, _NUMBER)),
}
_RULES = {name: rules for names, rules in _RULES_BY_NAMES.items() for name in names.split()}
# Older files, and some from Ollama's converter, name no pre-tokenizer. A token and its id identify these ones.
_NAMES_BY_MARKER = {("<|eot_id|>", 128009): "llama-bpe", ("<|im_end|>", 151645): "qwen2", ("<repo_name>", 3): "smollm"}
_NAMES_BY_MARKER |= {("[INST]", 3): "tekken", ("<|endoftext|>", 154820): "glm4"}


def build(metadata: Metadata, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether its family adds a BOS token by default."""
    name = metadata.get("tokenizer.ggml.pre", str, "default")
    if name == "default":
        name = next((known for (spelling, i), known in _NAMES_BY_MARKER.items() if ids.get(spelling) == i), name)
    if name == "default":
        raise ModelError(
            f"{metadata.path} names no pre-tokenizer. Use the safetensors, or convert them with a recent llama.cpp."
        )
    if (rules := _RULES.get(name)) is None:
        raise ModelError(f"{metadata.path} has the unknown pre-tokenizer {name!r:.40}. Use the model's safetensors.")
    metadata.require_neutral("tokenizer.ggml.metaspace.prepend_scheme", "never")
    tokenizer = Tokenizer(bpe_with_stored_merges(metadata, ids, ignore_merges=rules.ignore_merges))
    if metadata.get("tokenizer.ggml.normalizer.nfc", bool, rules.nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, rules.adds_bos


def bpe_with_stored_merges(metadata: Metadata, ids: dict[str, int], **options: Any) -> models.BPE:
    merges = metadata.strings("tokenizer.ggml.merges")
    # The library checks that each merge makes a token, but panics on one that is longer than them all.
    if max(map(len, merges), default=0) > max(map(len, ids), default=0) + 1:
        raise damaged(metadata.path, "a merge is longer than any token")
    try:
        return models.BPE(ids, [merge.partition(" ")[::2] for merge in merges], **options)
    except Exception as cause:  # The library raises nothing narrower.
        raise damaged(metadata.path, f"its merges do not fit its tokens: {cause!s:.120}") from None
