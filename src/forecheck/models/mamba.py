"""Mamba-2: a state-space layer, which keeps a recurrent state of fixed size instead of a KV cache."""

import math
from dataclasses import dataclass
from typing import Any

from forecheck import checks
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.config import Config
from forecheck.models.layers import LayerGroup, check_state_size, decay_rates, linear_attention_cache
from forecheck.models.recorder import Recorder

# Where a file's tensors go within the module. A key with a colon has no ".weight".
_GGUF_PARTS = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt:.bias": "dt_bias",
    "ssm_a:": "A",
    "ssm_d:": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
# transformers writes infinity as an object.
_NO_STEP_LIMITS = [[0, math.inf], [0, {"__float__": "Infinity"}]]


@dataclass(frozen=True, eq=False)
class Mamba2:
    heads: int
    head_dim: int
    groups: int  # the heads of a group share their keys (B), their queries (C) and their norm
    state_size: int
    kernel_size: int
    epsilon: float
    conv_bias: bool
    bias: bool
    module = "mamba"

    @property
    def cache(self) -> LayerGroup:
        return linear_attention_cache(self._conv_dim, self.kernel_size, self.heads, self.state_size, self.head_dim)

    def parameters(self, width: int) -> int:
        return (2 * self._inner + self._conv_dim + self.heads) * width

    def record(self, net: Recorder, x: int, name: str) -> int:
        graph, inner, key_width = net.graph, self._inner, self.groups * self.state_size
        projected = net.linear(x, net.width, f"{name}.in_proj", inner + self._conv_dim + self.heads, self.bias)
        gate, mixed, steps = net.split(projected, inner, self._conv_dim, self.heads)
        mixed = graph.convolve(mixed, net.weights.vector(f"{name}.conv1d.weight", self._conv_dim, self.kernel_size))
        if self.conv_bias:
            mixed = net.add_bias(mixed, f"{name}.conv1d.bias", self._conv_dim)
        values, keys, queries = net.split(graph.silu(mixed), inner, key_width, key_width)
        steps = net.add_bias(steps, f"{name}.dt_bias", self.heads)  # [rows, heads], before their softplus
        decays = graph.decay(steps, decay_rates(net, name, self.heads))
        read = graph.selective_scan(queries, keys, values, decays, graph.softplus(steps), self.state_size)
        skip = [gain for gain in net.weights.vector(f"{name}.D", self.heads) for _ in range(self.head_dim)]
        gated = graph.silu_gate(gate, graph.add(read, graph.affine(values, skip, [0.0] * inner)))
        normed = graph.rms_norm(gated, [1.0] * (inner // self.groups), self.epsilon)
        normed = graph.affine(normed, self._norm_weights(net, f"{name}.norm.weight"), [0.0] * inner)
        return net.linear(normed, inner, f"{name}.out_proj", net.width, self.bias)

    @property
    def _inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def _conv_dim(self) -> int:
        return self._inner + 2 * self.groups * self.state_size

    def _norm_weights(self, net: Recorder, name: str) -> list[float]:
        """GGUF stores a row for each group, and safetensors one row for all."""
        is_by_group = (stored := net.weights.find(name)) is not None and len(stored.shape) > 1
        rows = self.groups if is_by_group else 1
        return net.weights.vector(name, rows, self._inner // rows)


def parse_mamba(config: Config, epsilon: float) -> Mamba2:
    """Reads the settings under Granite's names, to which another family's caller translates its own."""
    config.require({"time_step_limit": _NO_STEP_LIMITS})
    heads, head_dim, groups, state_size = (
        config.size(f"mamba_{key}") for key in ("n_heads", "d_head", "n_groups", "d_state")
    )
    if heads % groups:
        raise checks.invalid_value("The number of Mamba heads", f"a multiple of {groups}", heads)
    check_state_size(heads, state_size, head_dim)
    kernel_size = checks.integer("The Mamba convolution's size", config.values.get("mamba_d_conv"), 2, 64)
    biases = config.flag("mamba_conv_bias", True), config.flag("mamba_proj_bias")
    return Mamba2(heads, head_dim, groups, state_size, kernel_size, epsilon, *biases)


def gguf_names(module: str) -> dict[str, str]:
    return {f"blk.N.{theirs}": f"model.layers.N.{module}.{ours}" for theirs, ours in _GGUF_PARTS.items()}


def from_gguf(keys: GgufSettings) -> dict[str, Any]:
    """The config that `parse_mamba` reads. GGUF stores the number of heads as `time_step_rank`."""
    heads = keys.size("ssm.time_step_rank")
    return {
        "mamba_n_heads": heads,
        "mamba_d_head": keys.size("ssm.inner_size") // heads,
        "mamba_n_groups": keys.size("ssm.group_count"),
        "mamba_d_state": keys.size("ssm.state_size"),
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_conv_bias": keys.has_tensor_ending("ssm_conv1d.bias"),
        "mamba_proj_bias": keys.has_tensor_ending("ssm_in.bias"),
    }
