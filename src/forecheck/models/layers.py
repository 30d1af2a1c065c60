"""The parts that layers are made of. A layer chooses its mixer and its feed-forward part separately."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from forecheck.checkpoints.source import unfinished
from forecheck.models.recorder import Recorder
from forecheck.models.rope import Rope


class LayerGroup(NamedTuple):
    """What some layers cache of a text. One that reads an earlier layer's keys and values adds nothing."""

    bytes_per_token: int = 0
    window: int | None = None  # the tokens that a row reads, its own included, if not all
    state_bytes: int = 0  # of a recurrent layer, whose window is 1
    int8_saving: int = 0  # the bytes per token that 8-bit keys and values take less

    def stored_as(self, kv_cache_dtype: str) -> "LayerGroup":
        saving = self.int8_saving if kv_cache_dtype == "int8" else 0
        return LayerGroup(self.bytes_per_token - saving, self.window, self.state_bytes)


class FeedForward(Protocol):
    """It works on each row alone."""

    def parameters(self, width: int) -> int: ...

    def record(self, net: Recorder, x: int, name: str) -> int:
        """From and to [rows, width], with the tensors under `name`."""


class Mixer(FeedForward, Protocol):
    """It reads a row's history, from what it has cached."""

    @property
    def module(self) -> str:
        """The name that its tensors have within a layer."""

    @property
    def cache(self) -> LayerGroup: ...


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward


@dataclass(frozen=True)
class RmsNorm:
    epsilon: float
    offset: float = 0.0  # added to the stored weights

    def record(self, net: Recorder, x: int, name: str, width: int | None = None) -> int:
        """Of the whole row, or of each head of this `width`."""
        weight = [self.offset + value for value in net.weights.vector(f"{name}.weight", width or net.width)]
        # The last norm often ends its file, and only the architecture knows whether stored zeros mean a gain of 0 or 1.
        if name == "model.norm" and not any(weight) and (tensor := net.weights.find(f"{name}.weight")):
            raise unfinished(tensor.path, f"{tensor.name} is all zeros")
        return net.graph.rms_norm(x, weight, self.epsilon)


@dataclass(frozen=True, eq=False)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # the positions that a token sees, its own included
    rope: Rope | None = None
    qk_norm: RmsNorm | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    has_sinks: bool = False
    module = "self_attn"

    @property
    def cache(self) -> LayerGroup:
        """A head has a multiple of 16 dimensions. At 8 bits a key and a value each have a scale of 32."""
        padded = self.head_dim + -self.head_dim % 16
        return LayerGroup(4 * self.kv_heads * padded, self.window, int8_saving=2 * self.kv_heads * (padded - 4))

    def parameters(self, width: int) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_dim * width

    def record(self, net: Recorder, x: int, name: str) -> int:
        queries, keys, values = self.project(net, x, name, q=self.heads, k=self.kv_heads, v=self.kv_heads)
        return self.output(net, self.attend(net, name, queries, keys, values), name)

    def project(self, net: Recorder, x: int, name: str, **counts: int) -> list[int]:
        """Each is [rows, count * head_dim]."""
        outputs = {f"{name}.{part}_proj": count * self.head_dim for part, count in counts.items()}
        return net.project(x, net.graph.width(x), outputs, self.qkv_bias)

    def keys_and_values(self, net: Recorder, x: int, name: str) -> list[int]:
        """Before `place`."""
        return self.project(net, x, name, k=self.kv_heads, v=self.kv_heads)

    def attend(self, net: Recorder, name: str, queries: int, keys: int, values: int) -> int:
        queries, keys = self.place(net, queries, f"{name}.q_norm"), self.place(net, keys, f"{name}.k_norm")
        sinks = net.weights.vector(f"{name}.sinks", self.heads) if self.has_sinks else []
        return net.attend(name, (queries, keys, values), self.head_dim, self.scale, self.window, sinks)

    def place(self, net: Recorder, heads: int, norm: str) -> int:
        """Gives queries or keys their norm and their position."""
        if self.qk_norm:
            heads = self.qk_norm.record(net, heads, norm, self.head_dim)
        if not (rope := self.rope):
            return heads
        return net.rotate(heads, rope.frequencies, rope.gain, self.head_dim)

    def output(self, net: Recorder, mixed: int, name: str) -> int:
        return net.linear(mixed, self.heads * self.head_dim, f"{name}.o_proj", net.width, self.output_bias)


@dataclass(frozen=True, eq=False)
class GatedMlp:
    inner: int
    activation: Literal["silu", "gelu"] = "silu"
    bias: bool = False

    def parameters(self, width: int) -> int:
        return 3 * self.inner * width

    def record(self, net: Recorder, x: int, name: str) -> int:
        outputs = {f"{name}.gate_proj": self.inner, f"{name}.up_proj": self.inner}
        gate, up = net.project(x, net.width, outputs, self.bias)  # [rows, inner]
        gated = net.graph.silu_gate(gate, up) if self.activation == "silu" else net.graph.gelu_gate(gate, up)
        return net.linear(gated, self.inner, f"{name}.down_proj", net.width, self.bias)


def convolution_cache(width: int, taps: int) -> LayerGroup:
    """Its state is its last few inputs, in float32."""
    input_bytes = 4 * (width + -width % 32)
    return LayerGroup(input_bytes, 1, (taps - 1) * input_bytes)
