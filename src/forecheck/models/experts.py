"""The mixture-of-experts feed-forward block, in which a router sends each token through a few of many MLPs."""

import re
from dataclasses import dataclass

from forecheck import checks
from forecheck._core import Matrix
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.tensors import MAX_EXPERTS
from forecheck.models.config import MAX_SIZE, Config
from forecheck.models.recorder import Recorder

_LAYER_NUMBER = re.compile(r"(?<=layers\.)\d+")


def gguf_names(router: str = "mlp.gate", experts: str = "mlp.experts") -> dict[str, str]:
    parts = ("gate", "up", "down", "gate_up")
    stacks = {f"blk.N.ffn_{part}_exps": f"model.layers.N.{experts}.{part}_proj" for part in parts}
    return stacks | {"blk.N.ffn_gate_inp": f"model.layers.N.{router}"}


def counts_from_gguf(keys: GgufSettings) -> dict[str, int]:
    return {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}


def read_sizes(config: Config, inner_key: str, active_key: str = "num_experts_per_tok") -> tuple[int, int, int]:
    """Reads the number of experts, the number used per token, and an expert's intermediate size."""
    total_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    total = checks.integer(total_key, config.values.get(total_key), 1, MAX_EXPERTS)
    active = checks.integer(active_key, config.values.get(active_key), 1, total)
    return total, active, checks.integer(inner_key, config.values.get(inner_key), 1, MAX_SIZE // total)


@dataclass(frozen=True, eq=False)
class MixtureOfExperts:
    num_experts: int
    top_k: int
    ffn_size: int
    norm_topk_prob: bool = True  # whether the chosen experts' weights add up to one
    bias: bool = False

    def parameters_per_expert(self, width: int) -> int:
        return 3 * self.ffn_size * width

    def parameters(self, width: int) -> int:
        return self.num_experts * (self.parameters_per_expert(width) + width)

    def record(self, net: Recorder, x: int, name: str) -> int:
        return self.run_experts(net, x, x, name)

    def route(self, net: Recorder, x: int, name: str) -> int:
        """Picks each row's experts in the block `name`."""
        return self.route_by(net, x, f"{name}.gate", [1.0] * self.num_experts)

    def route_by(self, net: Recorder, x: int, router: str, scales: list[float]) -> int:
        return net.graph.route(self.router_logits(net, x, router), self.top_k, self.norm_topk_prob, scales)

    def router_logits(self, net: Recorder, x: int, router: str) -> int:
        """The router is not quantised: it is small, and its errors swap whole experts."""
        logits = net.matmul(x, router, net.weights.unquantised_matrix(router, self.num_experts, net.width))
        return net.add_bias(logits, f"{router}.bias", self.num_experts) if self.bias else logits

    def run_experts(self, net: Recorder, router_input: int, x: int, name: str) -> int:
        def linear(inputs: int, part: str) -> int:
            rows = net.width if part == "down" else self.ffn_size
            biases = net.weights.expert_biases(self._layers(name, part), rows) if self.bias else []
            return net.graph.expert_linear(inputs, routing, matrices[part], biases)

        routing, matrices = self.route(net, router_input, name), self._matrices(net, name)
        if net.weights.is_streamed:
            self._prefetch(net, router_input, routing, name)
        gate, up = linear(x, "gate"), linear(x, "up")  # [rows, top_k * ffn_size]
        results = linear(self.activate(net, gate, up), "down")  # [rows, top_k * width]
        return net.graph.combine(results, routing, net.width)

    def activate(self, net: Recorder, gate: int, up: int) -> int:
        return net.graph.silu_gate(gate, up)

    def _layers(self, name: str, part: str) -> list[str]:
        return [f"{name}.experts.{expert}.{part}_proj" for expert in range(self.num_experts)]

    def _matrices(self, net: Recorder, name: str) -> dict[str, Matrix]:
        inner, outer = (self.ffn_size, net.width), (net.width, self.ffn_size)
        shapes = {"gate": inner, "up": inner, "down": outer}
        return {part: net.weights.experts(self._layers(name, part), *shape) for part, shape in shapes.items()}

    def _prefetch(self, net: Recorder, router_input: int, routing: int, name: str) -> None:
        """Starts to read this layer's experts, and then a guess at the next layer's.

        The hidden state changes little from layer to layer, so the guess is the next router's choice for this one's.
        """
        next_name = self._next_block(net, name)
        guess = self.route(net, router_input, next_name) if next_name else None
        next_matrices = self._matrices(net, next_name) if next_name else {}
        net.graph.prefetch_experts(routing, [*self._matrices(net, name).values()], guess, [*next_matrices.values()])

    def _next_block(self, net: Recorder, name: str) -> str | None:
        """The name of this block in the next layer, if that has experts."""
        next_name = _LAYER_NUMBER.sub(lambda number: str(int(number[0]) + 1), name)
        return next_name if f"{self._layers(next_name, 'up')[0]}.weight" in net.weights else None
