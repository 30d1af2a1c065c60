"""Rebuilds a model's tokenizer.json, and what goes with it, from the tokens in its GGUF file."""

import re

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, processors

from forecheck.checkpoints.gguf import byte_level, encoder_tokenizers, sentencepiece
from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.source import damaged
from forecheck.errors import ModelError

_NAMED_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# The encoders' kinds of tokenizer, WordPiece and Unigram, with the ids of the tokens that a file may leave unnamed.
_ENCODER_IDS = {"bert": {"unknown": 100, "cls": 101, "seperator": 102}, "t5": {"bos": 0, "eos": 2, "unknown": 3}}
# The converter keeps only one of a model's end tokens, so the others are known by their spelling.
_END_SPELLINGS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
)
# Spellings that end generation only if they are control tokens: to Qwen and Gemma, `</s>` is HTML.
_AMBIGUOUS_END_SPELLINGS = ("</s>", "<eos>", "<EOT>", "▁<EOT>")
_TURN_START_SPELLINGS = ("<|im_start|>", "<start_of_turn>")
# Normalisers that are not implemented, with the values that turn them off.
_NEUTRAL_VALUES = {
    "normalizer.lowercase": [False],
    "normalizer.strip_accents": [False],
    "remove_extra_whitespaces": [False],
    "precompiled_charsmap": [],
}
_PHI3_KEEPS_SPACES_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_PADDING = re.compile(r"\[PAD\d+\]")


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        model = metadata.get("tokenizer.ggml.model", str)
        if model not in ("gpt2", "llama", "gemma4", *_ENCODER_IDS):
            raise ModelError(
                f"{metadata.path} has a tokenizer of the kind {model!r:.40}, which is not supported. "
                "Use a file with byte-level BPE or SentencePiece, or the model's safetensors."
            )
        for key, neutral in () if model in _ENCODER_IDS else _NEUTRAL_VALUES.items():
            metadata.require_neutral(f"tokenizer.ggml.{key}", *neutral)
        self._model, self._is_sentencepiece = model, model in ("llama", "gemma4")
        self._is_gemma4 = "gemma4" in (model, metadata.get("tokenizer.ggml.pre", str, ""))
        self._spellings = list(metadata.strings("tokenizer.ggml.tokens"))
        self.size = len(self._spellings)
        self._types = metadata.numbers("tokenizer.ggml.token_type", self.size).copy()
        self._drop_padding()
        if model == "bert":
            control = set(self._ids_of_type(TokenType.CONTROL))
            self._spellings = encoder_tokenizers.wordpiece_spellings(self._spellings, control)
        self._ids = dict(zip(self._spellings, range(self.size), strict=False))
        if len(self._ids) != len(self._spellings):
            twice = next(spelling for i, spelling in enumerate(self._spellings) if self._ids[spelling] != i)
            raise damaged(metadata.path, f"it has the token {twice!r:.40} twice")
        if self._is_sentencepiece:
            self._restore_spaces()

        named = {name: self._special_token_id(key) for name, key in _NAMED_KEYS.items()}
        self.named_tokens = {f"{name}_token": self._spellings[i] for name, i in named.items() if i is not None}
        self.chat_template = metadata.get("tokenizer.chat_template", str, "") or None
        self.end_tokens = self._end_tokens()
        # Some files type these markers as normal tokens, and they would then be split into pieces in a prompt.
        markers = (named["bos"], *map(self._ids.get, _TURN_START_SPELLINGS), *self.end_tokens)
        self._types[[i for i in markers if i is not None]] = TokenType.CONTROL

    def tokenizer(self, is_pooling: bool = False) -> Tokenizer:
        """For a pooling model, the tokenizer also ends each text, and joins a pair of them, as the model expects."""
        if self._model in _ENCODER_IDS:
            if not is_pooling:  # These tokenizers have no decoder, so an answer would be garbled.
                raise ModelError(
                    f"{self._metadata.path} has a tokenizer of the kind {self._model!r}, with which a model cannot "
                    "write text. Nor does it say how to pool a text, in pooling_type."
                )
            tokenizer, adds_bos = self._encoder_tokenizer(), True
        elif self._is_sentencepiece:
            unknown = self.named_tokens.get("unk_token")
            tokenizer = sentencepiece.build(self._metadata, self._ids, self._types, unknown, has_merges=self._is_gemma4)
            adds_bos = True
        else:
            tokenizer, adds_bos = byte_level.build(self._metadata, self._ids)
        tokenizer.add_tokens(self._added_tokens())
        bos = self.named_tokens.get("bos_token")
        # Gemma 4 needs it, though many of its files say that it does not.
        if bos and (self._is_gemma4 or self._metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos)):
            # The template's own name for the token, since a spelling may hold what its syntax reserves.
            start = {"id": "bos", "ids": [self._ids[bos]], "tokens": [bos]}
            tokenizer.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[start])
        if is_pooling:
            tokenizer.post_processor = self._pooling_template(has_start=bool(tokenizer.encode("").ids))
        return tokenizer

    def _encoder_tokenizer(self) -> Tokenizer:
        unknown = self._required_token_id("unknown")
        if self._model == "bert":
            return encoder_tokenizers.build_wordpiece(self._metadata, self._ids, self._spellings[unknown])
        return encoder_tokenizers.build_unigram(self._metadata, self._spellings, unknown)

    def _pooling_template(self, has_start: bool) -> processors.TemplateProcessing:
        """BERT tells the two texts of a pair apart by their type, and RoBERTa by a second end token between them."""
        if self._model == "bert":
            ids = {"bos": self._special_token_id("bos"), "eos": self._required_token_id("seperator")}
            ids["bos"] = self._required_token_id("cls") if ids["bos"] is None else ids["bos"]
            single, pair = "bos $A eos", "bos $A eos $B:1 eos:1"
        else:
            has_end = self._metadata.get("tokenizer.ggml.add_eos_token", bool, True)
            ids = {name: self._required_token_id(name) for name in ["bos"] * has_start + ["eos"] * has_end}
            single = "bos " * has_start + "$A" + " eos" * has_end
            pair = single + " eos" * has_end + " $B" + " eos" * has_end
        tokens = [{"id": name, "ids": [token], "tokens": [name]} for name, token in ids.items()]
        return processors.TemplateProcessing(single=single, pair=pair, special_tokens=tokens)

    def _required_token_id(self, name: str) -> int:
        if (token := self._special_token_id(name)) is None:
            raise self._metadata.refusal(f"tokenizer.ggml.{name}_token_id", "a token's id")
        return token

    def _added_tokens(self) -> list[AddedToken]:
        """The special and user-defined tokens. Phi-3's strip the spaces after them, which only its name reveals."""
        name = str(self._metadata.values.get("general.name")).lower()
        is_phi3 = self._is_sentencepiece and ("phi-3" in name or "phi3" in name)
        plain = set(self._ids_of_type(TokenType.USER_DEFINED))
        return [
            AddedToken(
                self._spellings[i],
                normalized=False,
                special=i not in plain,
                rstrip=is_phi3 and self._spellings[i] not in _PHI3_KEEPS_SPACES_AFTER,
            )
            for i in self._ids_of_type(TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]

    def _drop_padding(self) -> None:
        """Removes the tokens that llama.cpp's converter invents for the spare rows of the embedding."""
        while self._spellings and _PADDING.fullmatch(self._spellings[-1]):
            self._spellings.pop()
        self._types = self._types[: len(self._spellings)]

    def _restore_spaces(self) -> None:
        """Puts "▁" back in added tokens, such as Gemma's runs of spaces, where the converter wrote plain spaces."""
        for i in self._ids_of_type(TokenType.USER_DEFINED):
            if (marked := self._spellings[i].replace(" ", sentencepiece.SPACE)) not in self._ids:
                self._ids[marked] = self._ids.pop(self._spellings[i])
                self._spellings[i] = marked

    def _end_tokens(self) -> frozenset[int]:
        control = set(self._ids_of_type(TokenType.CONTROL))
        found = [*map(self._special_token_id, ("eos", "eot", "eom")), *map(self._ids.get, _END_SPELLINGS)]
        found += [i for i in map(self._ids.get, _AMBIGUOUS_END_SPELLINGS) if i in control]
        found += [self._ids.get("<eos>")] if self._is_gemma4 else []  # Some of its files type that as text.
        # GLM ends a turn by opening the next role's, which its first files do not record.
        found += map(self._ids.get, ("<|user|>", "<|observation|>")) if "[gMASK]" in self._ids else []
        # Ollama's converter lists all the end tokens.
        if isinstance(listed := self._metadata.values.get("tokenizer.ggml.eos_token_ids"), np.ndarray):
            found += map(int, np.intersect1d(listed, np.arange(len(self._spellings))))
        # In gpt-oss, <|end|> ends only one message of an answer, so generation goes on.
        inner = self._ids.get("<|end|>") if {"<|return|>", "<|call|>"} <= self._ids.keys() else None
        return frozenset(i for i in found if i is not None and i != inner)

    def _special_token_id(self, name: str) -> int | None:
        """A special token's id, or None if it is outside the vocabulary: converters write -1 or 2**32 - 1 for none."""
        default = (_SENTENCEPIECE_IDS if self._is_sentencepiece else _ENCODER_IDS.get(self._model, {})).get(name, -1)
        token = self._metadata.get(f"tokenizer.ggml.{name}_token_id", int, default)
        return token if 0 <= token < len(self._spellings) else None

    def _ids_of_type(self, *types: TokenType) -> list[int]:
        return list(map(int, np.flatnonzero(np.isin(self._types, types))))
