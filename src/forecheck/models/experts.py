"""The mixture-of-experts feed-forward block, in which a router sends each token through a few of many MLPs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from forecheck import checks
from forecheck._core import Matrix
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.tensors import MAX_EXPERTS
from forecheck.models.config import MAX_SIZE, Config
from forecheck.models.layers import FeedForward
from forecheck.models.recorder import Recorder

GGUF_SOFTMAX, GGUF_SIGMOID = 1, 2  # the values of `expert_gating_func`
_COUNT_KEYS = ("num_local_experts", "n_routed_experts")
_LAYER_NUMBER = re.compile(r"(?<=layers\.)(\d+)")
# In Nemotron, a few layers without experts lie between those that have them.
_MAX_LAYERS_AHEAD = 3


def gguf_names(router: str = "mlp.gate", experts: str = "mlp.experts") -> dict[str, str]:
    parts = ("gate", "up", "down", "gate_up")
    stacks = {f"blk.N.ffn_{part}_exps": f"model.layers.N.{experts}.{part}_proj" for part in parts}
    return stacks | {"blk.N.ffn_gate_inp": f"model.layers.N.{router}"}


def shared_gguf_names(module: str) -> dict[str, str]:
    return {f"blk.N.ffn_{part}_shexp": f"model.layers.N.{module}.{part}_proj" for part in ("gate", "up", "down")}


def counts_from_gguf(keys: GgufSettings) -> dict[str, int]:
    return {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}


def routing_from_gguf(keys: GgufSettings) -> dict[str, Any]:
    """The config that `read_routing` reads. In GGUF, 0 means the default."""
    groups = keys.get("expert_group_count", int, 0) or 1
    return {
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0.0) or 1,
        "n_group": groups,
        "topk_group": keys.get("expert_group_used_count", int, 0) or groups,
    }


def read_routing(config: Config, num_experts: int, top_k: int) -> dict[str, Any]:
    """Reads the settings of DeepSeek V3's router, as the arguments of `SigmoidExperts`."""
    groups = config.size("n_group", 1)
    top_groups = checks.integer("topk_group", config.values.get("topk_group", 1), 1, groups)
    size, rest = divmod(num_experts, groups)
    if top_groups < groups and (rest or size < 2 or size * top_groups < top_k):
        raise checks.invalid_value("n_group", f"a divisor of {num_experts} that leaves {top_k} to choose", groups)
    weighting = {
        "norm_topk_prob": config.flag("norm_topk_prob", True),
        "scale": config.positive("routed_scaling_factor", 1),
    }
    return weighting | {"groups": groups, "top_groups": top_groups}


def read_sizes(config: Config, inner_key: str, active_key: str = "num_experts_per_tok") -> tuple[int, int, int]:
    """Reads the number of experts, the number used per token, and an expert's intermediate size."""
    total_key = next((key for key in _COUNT_KEYS if key in config), "num_experts")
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
    scale: float = 1.0  # multiplies the chosen experts' weights
    shared_experts: FeedForward | None = None  # a block that every token goes through as well
    expert_width: int | None = None  # the width of an expert's input and output, if that is not the hidden size
    input_projections: ClassVar[tuple[str, ...]] = ("gate", "up")

    def parameters_per_expert(self, width: int) -> int:
        return (len(self.input_projections) + 1) * self.ffn_size * (self.expert_width or width)

    def parameters(self, width: int) -> int:
        shared = self.shared_experts.parameters(width) if self.shared_experts else 0
        return self.num_experts * (self.parameters_per_expert(width) + width) + shared

    def record(self, net: Recorder, x: int, name: str) -> int:
        if not self.shared_experts:
            return self.run_experts(net, x, x, name)
        shared = self.shared_experts.record(net, x, f"{name}.shared_experts")
        return net.graph.add(self.run_experts(net, x, x, name), shared)

    def route(self, net: Recorder, x: int, name: str) -> int:
        """Picks each row's experts in the block `name`."""
        return self.route_by(net, x, f"{name}.gate", [self.scale] * self.num_experts)

    def route_by(self, net: Recorder, x: int, router: str, scales: list[float]) -> int:
        return net.graph.route(self.router_logits(net, x, router), self.top_k, self.norm_topk_prob, scales)

    def router_logits(self, net: Recorder, x: int, router: str) -> int:
        """The router is not quantised: it is small, and its errors swap whole experts."""
        logits = net.matmul(x, router, net.weights.unquantised_matrix(router, self.num_experts, net.width))
        return net.add_bias(logits, f"{router}.bias", self.num_experts) if self.bias else logits

    def run_experts(self, net: Recorder, router_input: int, x: int, name: str) -> int:
        width = self.expert_width or net.width

        def linear(inputs: int, part: str) -> int:
            rows = width if part == "down" else self.ffn_size
            biases = net.weights.expert_biases(self._layers(name, part), rows) if self.bias else []
            return net.graph.expert_linear(inputs, routing, matrices[part], biases)

        routing, matrices = self.route(net, router_input, name), self._matrices(net, name)
        if net.weights.is_streamed:
            self._prefetch(net, router_input, routing, name)
        inner = self.expand(net, lambda part: linear(x, part))  # [rows, top_k * ffn_size]
        return net.graph.combine(linear(inner, "down"), routing, width)

    def expand(self, net: Recorder, project: Callable[[str], int]) -> int:
        """Computes the experts' activations. `project` applies one of the `input_projections`."""
        return self.activate(net, project("gate"), project("up"))

    def activate(self, net: Recorder, gate: int, up: int) -> int:
        return net.graph.silu_gate(gate, up)

    def _layers(self, name: str, part: str) -> list[str]:
        return [f"{name}.experts.{expert}.{part}_proj" for expert in range(self.num_experts)]

    def _matrices(self, net: Recorder, name: str) -> dict[str, Matrix]:
        shape = self.ffn_size, self.expert_width or net.width
        shapes = dict.fromkeys(self.input_projections, shape) | {"down": shape[::-1]}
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
        """The name of this block in the next layer that has experts, if one is near."""
        before, number, after = _LAYER_NUMBER.split(name)
        later = (f"{before}{int(number) + ahead}{after}" for ahead in range(1, _MAX_LAYERS_AHEAD + 1))
        return next((each for each in later if f"{self._layers(each, 'up')[0]}.weight" in net.weights), None)


@dataclass(frozen=True, eq=False, kw_only=True)
class SigmoidExperts(MixtureOfExperts):
    """Experts that a sigmoid scores. A bias for each balances their load: it sways the choice, and not the weights."""

    bias_name: str | None = "gate.e_score_correction_bias"
    epsilon: float = 1e-20  # added to the sum by which the weights are divided
    groups: int = 1
    top_groups: int = 1  # how many of the groups a token's experts may come from

    def route(self, net: Recorder, x: int, name: str) -> int:
        keys = scores = net.graph.sigmoid(self.router_logits(net, x, f"{name}.gate"))
        if self.bias_name:
            keys = net.add_bias(scores, f"{name}.{self.bias_name}", self.num_experts)
        if self.top_groups < self.groups:
            keys = net.graph.mask_groups(keys, self.groups, self.top_groups)
        return net.graph.route_by_keys(
            keys, scores, self.top_k, self.epsilon if self.norm_topk_prob else None, self.scale
        )
