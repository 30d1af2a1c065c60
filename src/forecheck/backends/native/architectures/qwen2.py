"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values alone."""

from forecheck.backends.native.architectures.llama import Llama


class Qwen2(Llama):
    def has_bias(self, part: str) -> bool:
        return part == "heads"
