"""How an architecture's tensors are named and arranged in a GGUF file."""

from collections.abc import Mapping
from typing import NamedTuple


class GgufLayout(NamedTuple):
    architecture: str  # as in `general.architecture`
    # GGUF names to transformers' names, with N for the layer. A key `part:.suffix` maps one tensor to its full name.
    names: Mapping[str, str]
    interleaves_rope: bool = False  # whether Q and K are permuted so that each RoPE pair is adjacent
    norms_add_one: bool = False  # whether norm weights are stored as transformers' values plus 1
    skipped_prefixes: tuple[str, ...] = ()  # name prefixes of tensors that are not loaded, such as a vision encoder's
