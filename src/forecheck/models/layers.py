"""The building blocks of a layer: norms, attention and MLPs. `width` is the hidden size throughout."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, Self

from forecheck import _core, checks
from forecheck.checkpoints.source import unfinished
from forecheck.models.config import TANH_GELU, Config
from forecheck.models.recorder import AttentionInputs, Recorder
from forecheck.models.rope import Rope
from forecheck.portable_math import exp

_MAX_STATE_BYTES = 4 << 24  # of one recurrent layer, for which the core allows 2^24 floats


class LayerGroup(NamedTuple):
    """The cache needs of layers that have one window. A layer that shares another's keys and values adds nothing."""

    bytes_per_token: int = 0
    window: int | None = None  # how many tokens a token attends to, itself included; None for all
    state_bytes: int = 0  # the size of the recurrent state, for layers whose window is 1
    int8_saving: int = 0  # the bytes per token saved by storing keys and values as int8

    def stored_as(self, kv_cache_dtype: str) -> "LayerGroup":
        saving = self.int8_saving if kv_cache_dtype == "int8" else 0
        return LayerGroup(self.bytes_per_token - saving, self.window, self.state_bytes)


class FeedForward(Protocol):
    """A block that transforms each token independently, such as an MLP or a mixture of experts."""

    def parameters(self, width: int) -> int: ...

    def record(self, net: Recorder, x: int, name: str) -> int:
        """Adds the block to the graph, mapping [rows, width] to [rows, width]. `name` is its tensors' prefix."""


class Mixer(FeedForward, Protocol):
    """A block that mixes in earlier tokens from its cache: attention, a delta net, Mamba-2 or a convolution."""

    @property
    def module(self) -> str:
        """The block's tensor prefix within a layer, such as "self_attn"."""

    @property
    def cache(self) -> LayerGroup: ...


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward


@dataclass(frozen=True)
class RmsNorm:
    epsilon: float
    offset: float = 0.0  # added to the stored weights
    has_weights: bool = True

    def record(self, net: Recorder, x: int, name: str, width: int | None = None) -> int:
        """Normalises the whole row or, if `width` is given, each head of that width."""
        if not self.has_weights:
            return net.graph.rms_norm(x, [1.0] * (width or net.width), self.epsilon)
        weight = [self.offset + value for value in net.weights.vector(f"{name}.weight", width or net.width)]
        # An unfinished download often zeroes the final norm. Only here is it known whether stored zeros mean 0 or 1.
        if name == "model.norm" and not any(weight) and (tensor := net.weights.find(f"{name}.weight")):
            raise unfinished(tensor.path, f"{tensor.name} is all zeros")
        return net.graph.rms_norm(x, weight, self.epsilon)


def layer_norm(net: Recorder, x: int, name: str, epsilon: float) -> int:
    width = net.graph.width(x)
    normed = net.graph.rms_norm(net.graph.centre(x), [1.0] * width, epsilon)
    weight, bias = (net.weights.vector(f"{name}.{part}", width) for part in ("weight", "bias"))
    return net.graph.affine(normed, weight, bias)


@dataclass(frozen=True, eq=False)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # the sliding window in tokens, the current one included
    rope: Rope | None = None
    qk_norm: RmsNorm | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    has_sinks: bool = False
    is_causal: bool = True  # if not, a token attends to later ones too, as far as the window goes
    sees_whole_image: bool = False  # whether an image's rows attend to its later rows too
    module = "self_attn"

    @property
    def view(self) -> str:
        """The core's name for the cached tokens that a row attends to."""
        return "whole_image" if self.sees_whole_image else "history"

    @property
    def cache(self) -> LayerGroup:
        f16, int8 = (self.kv_heads * _core.kv_head_bytes(dtype, self.head_dim) for dtype in ("f16", "int8"))
        return LayerGroup(f16, self.window, int8_saving=f16 - int8)

    def parameters(self, width: int) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_dim * width

    def record(self, net: Recorder, x: int, name: str) -> int:
        queries, keys, values = self.project(net, x, name, q=self.heads, k=self.kv_heads, v=self.kv_heads)
        return self.output(net, self.attend(net, name, queries, keys, values), name)

    def project(self, net: Recorder, x: int, name: str, **counts: int) -> list[int]:
        """Applies the projections named in `counts` (q, k or v). Each result is [rows, count * head_dim]."""
        outputs = {f"{name}.{part}_proj": count * self.head_dim for part, count in counts.items()}
        return net.project(x, net.graph.width(x), outputs, self.qkv_bias, f"{name}.{''.join(counts)}_proj")

    def project_kv(self, net: Recorder, x: int, name: str) -> list[int]:
        """The keys and values, before `norm_and_rope`."""
        return self.project(net, x, name, k=self.kv_heads, v=self.kv_heads)

    def attend(self, net: Recorder, name: str, queries: int, keys: int, values: int) -> int:
        queries = self.norm_and_rope(net, queries, f"{name}.q_norm")
        keys = self.norm_and_rope(net, keys, f"{name}.k_norm")
        inputs = AttentionInputs(queries, keys, values, self.head_dim, self.scale, self.window)
        if not self.is_causal:
            return net.attend_both_ways(inputs)
        sinks = net.weights.vector(f"{name}.sinks", self.heads) if self.has_sinks else []
        return net.attend(name, inputs, sinks, self.view)

    def norm_and_rope(self, net: Recorder, heads: int, norm: str) -> int:
        if self.qk_norm:
            heads = self.qk_norm.record(net, heads, norm, self.head_dim)
        if not (rope := self.rope):
            return heads
        return net.rotate(heads, rope.frequencies, rope.attention_factor, self.head_dim, rope.axes)

    def output(self, net: Recorder, mixed: int, name: str) -> int:
        return net.linear(mixed, self.heads * self.head_dim, f"{name}.o_proj", net.width, self.output_bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class GatedAttention(Attention):
    """Attention whose heads' outputs are multiplied by sigmoid gates, which gate_proj computes from its input."""

    gates: int  # one for each head, or for each of their dimensions

    def parameters(self, width: int) -> int:
        return super().parameters(width) + self.gates * width

    def record(self, net: Recorder, x: int, name: str) -> int:
        parts = self.project(net, x, name, q=self.heads, k=self.kv_heads, v=self.kv_heads)
        gates = net.graph.sigmoid(net.linear(x, net.width, f"{name}.gate_proj", self.gates))
        return self.output(net, net.graph.multiply(self.attend(net, name, *parts), gates), name)


@dataclass(frozen=True, eq=False)
class GatedMlp:
    ffn_size: int
    activation: Literal["silu", "gelu"] = "silu"
    bias: bool = False

    def parameters(self, width: int) -> int:
        return 3 * self.ffn_size * width

    def record(self, net: Recorder, x: int, name: str) -> int:
        outputs = {f"{name}.gate_proj": self.ffn_size, f"{name}.up_proj": self.ffn_size}
        gate, up = net.project(x, net.width, outputs, self.bias, f"{name}.gate_up_proj")  # [rows, ffn_size]
        gated = net.graph.silu_gate(gate, up) if self.activation == "silu" else net.graph.gelu_gate(gate, up)
        return net.linear(gated, self.ffn_size, f"{name}.down_proj", net.width, self.bias)


@dataclass(frozen=True, eq=False)
class GeluMlp:
    ffn_size: int
    is_exact: bool  # whether GELU is computed with erf, rather than tanh

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config.require({"hidden_act": ["gelu", *TANH_GELU]})
        return cls(config.size("intermediate_size"), config.values.get("hidden_act") not in TANH_GELU)

    def parameters(self, width: int) -> int:
        return 2 * self.ffn_size * width

    def record(self, net: Recorder, x: int, name: str) -> int:
        wide = net.linear(x, net.width, f"{name}.up_proj", self.ffn_size, bias=True)
        wide = net.graph.gelu_erf(wide) if self.is_exact else net.graph.gelu(wide)
        return net.linear(wide, self.ffn_size, f"{name}.down_proj", net.width, bias=True)


def convolution_cache(width: int, kernel_size: int) -> LayerGroup:
    input_bytes, state_bytes = _core.convolution_bytes(width, kernel_size)
    return LayerGroup(input_bytes, 1, state_bytes)


def linear_attention_cache(conv_dim: int, kernel_size: int, heads: int, key_dim: int, value_dim: int) -> LayerGroup:
    """The cache of a delta net or of Mamba-2, each of which begins with a convolution."""
    convolution = convolution_cache(conv_dim, kernel_size)
    per_token, state = (heads * size for size in _core.linear_head_bytes(key_dim, value_dim))
    return LayerGroup(convolution.bytes_per_token + per_token, 1, convolution.state_bytes + state)


def check_state_size(heads: int, key_dim: int, value_dim: int) -> None:
    """Refuses a delta net or Mamba-2 whose recurrent state is larger than the core allows."""
    state_bytes = heads * _core.linear_head_bytes(key_dim, value_dim)[1]
    checks.integer("The size in bytes of a layer's recurrent state", state_bytes, 1, _MAX_STATE_BYTES)


def decay_rates(net: Recorder, name: str, heads: int) -> list[float]:
    """The decay rate A of each head of a recurrent layer. GGUF stores A itself, and transformers stores log(-A)."""
    if f"{name}.A" in net.weights:
        return net.weights.vector(f"{name}.A", heads)
    return [-exp(min(logarithm, 80)) for logarithm in net.weights.vector(f"{name}.A_log", heads)]
