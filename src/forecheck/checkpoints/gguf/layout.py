"""How an architecture's tensors lie in a GGUF file."""

from collections.abc import Mapping
from typing import NamedTuple


class GgufLayout(NamedTuple):
    architecture: str  # as in `general.architecture`
    names: Mapping[str, str]  # to those of transformers, with N for a layer's number
    interleaves_rope: bool = False  # whether Q and K have side by side the two outputs that rope turns together
    norms_add_one: bool = False  # whether a norm is the whole gain, where transformers has its difference from 1
    towers: tuple[str, ...] = ()  # how the names of tensors begin that text does not pass through
