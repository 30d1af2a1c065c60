"""Qwen3: Llama with a norm on each query and key head."""

from forecheck.backends.native.architectures.llama import Llama


class Qwen3(Llama):
    def heads(self, x: int, name: str) -> list[int]:
        queries, keys, values = super().heads(x, name)
        width = self.config.head_dim
        return [self.norm(queries, f"{name}.q_norm", width), self.norm(keys, f"{name}.k_norm", width), values]
