"""The mixture-of-experts feed-forward block, in which a router sends each token through a few of many MLPs."""

from dataclasses import dataclass

from forecheck import checks
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.tensors import MAX_EXPERTS
from forecheck.models.config import MAX_SIZE, Config
from forecheck.models.recorder import Recorder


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
        return self.run_experts(net, x, self.route(net, x, f"{name}.gate", [1.0] * self.num_experts), f"{name}.experts")

    def route(self, net: Recorder, x: int, name: str, scales: list[float]) -> int:
        """Picks each row's experts. The router is not quantised: it is small, and its errors swap whole experts."""
        logits = net.graph.linear(x, net.weights.unquantised_matrix(name, self.num_experts, net.width))
        if self.bias:
            logits = net.add_bias(logits, f"{name}.bias", self.num_experts)
        return net.graph.route(logits, self.top_k, self.norm_topk_prob, scales)

    def run_experts(self, net: Recorder, x: int, routing: int, name: str) -> int:
        def linear(inputs: int, part: str, rows: int, columns: int) -> int:
            layers = [f"{name}.{expert}.{part}_proj" for expert in range(self.num_experts)]
            return net.graph.expert_linear(inputs, routing, *net.weights.experts(layers, rows, columns, self.bias))

        gate, up = (linear(x, part, self.ffn_size, net.width) for part in ("gate", "up"))  # [rows, top_k * ffn_size]
        results = linear(self.activate(net, gate, up), "down", net.width, self.ffn_size)  # [rows, top_k * width]
        return net.graph.combine(results, routing, net.width)

    def activate(self, net: Recorder, gate: int, up: int) -> int:
        return net.graph.silu_gate(gate, up)
