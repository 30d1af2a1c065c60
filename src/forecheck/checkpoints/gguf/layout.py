"""How an architecture's tensors are named and arranged in a GGUF file."""

from collections.abc import Mapping
from typing import NamedTuple

# Ollama's converter keeps a model's image and audio encoders in the same file, under these names.
ENCODER_PREFIXES = ("v.", "a.", "mm.", "model.vision_tower.")


class GgufLayout(NamedTuple):
    architecture: str  # as in `general.architecture`
    # GGUF names to transformers' names, with N for the layer. A key `part:.suffix` maps one tensor to its full name.
    names: Mapping[str, str]
    interleaves_rope: bool = False  # whether Q and K are permuted so that each RoPE pair is adjacent
    norms_add_one: bool = False  # whether norm weights are stored as transformers' values plus 1
    skipped_prefixes: tuple[str, ...] = ()  # name prefixes of tensors that are not loaded, such as a vision encoder's
    has_gated_queries: bool = False  # whether Q has a gate beside each head, and so twice as many rows
    aliases: tuple[str, ...] = ()  # other converters' names for the architecture
    pre_tokenizer: str = "default"  # the family's pre-tokenizer, for a file that names none
