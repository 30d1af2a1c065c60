"""Mistral: Llama without biases. Its sliding window comes with the config."""

from forecheck.backends.native.architectures.llama import Llama


class Mistral(Llama):
    def has_bias(self, part: str) -> bool:
        return False
