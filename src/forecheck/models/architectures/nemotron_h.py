"""Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention without RoPE, an MLP or experts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from forecheck import checks
from forecheck.checkpoints.gguf.layout import ENCODER_PREFIXES, GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.tensor_names import MTP_PREFIX, renamed
from forecheck.checkpoints.tensors import Tensor
from forecheck.models import experts, mamba
from forecheck.models.architectures.llama import FULL, GGUF_NAMES, LINEAR, Llama
from forecheck.models.config import Config
from forecheck.models.layers import FeedForward, LayerGroup, Mixer
from forecheck.models.recorder import Recorder

_MLP, _MOE = "mlp", "moe"
# Each kind of block, by its letter in `hybrid_override_pattern` and by its names in `layers_block_type`.
_KINDS = {"M": LINEAR, "*": FULL, "-": _MLP, "E": _MOE, "mamba": LINEAR, "attention": FULL}
_KINDS |= {kind: kind for kind in _KINDS.values()}
# The keys that `parse_mamba` reads, and this family's names for them.
_MAMBA_KEYS = {
    "mamba_n_heads": "mamba_num_heads",
    "mamba_d_head": "mamba_head_dim",
    "mamba_n_groups": "n_groups",
    "mamba_d_state": "ssm_state_size",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_proj_bias": "use_bias",
}
_LATENT_PARTS = {"down": "fc1", "in": "fc1", "up": "fc2", "out": "fc2"}  # llama.cpp's names and Ollama's
_GGUF_NAMES = {
    **{theirs: ours.replace("self_attn", "mixer").replace("mlp", "mixer") for theirs, ours in GGUF_NAMES.items()},
    **{
        f"blk.N.ffn_latent_{theirs}": f"model.layers.N.mixer.{ours}_latent_proj"
        for theirs, ours in _LATENT_PARTS.items()
    },
    **experts.gguf_names("mixer.gate", "mixer.experts"),
    **experts.shared_gguf_names("mixer.shared_experts"),
    **mamba.gguf_names("mixer"),
    "blk.N.attn_norm": "model.layers.N.norm",
    "blk.N.exp_probs_b:.bias": "model.layers.N.mixer.gate.e_score_correction_bias",
}


class _Absent:
    """The half that a layer lacks: its mixer, or its feed-forward block."""

    module, cache = "", LayerGroup()

    def parameters(self, width: int) -> int:
        return 0

    def record(self, net: Recorder, x: int, name: str) -> int:
        return x


_ABSENT = _Absent()


@dataclass(frozen=True, eq=False)
class _SquaredReluMlp:
    ffn_size: int
    bias: bool

    def parameters(self, width: int) -> int:
        return 2 * self.ffn_size * width

    def record(self, net: Recorder, x: int, name: str) -> int:
        inner = net.graph.squared_relu(net.linear(x, net.width, f"{name}.up_proj", self.ffn_size, self.bias))
        return net.linear(inner, self.ffn_size, f"{name}.down_proj", net.width, self.bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SquaredReluExperts(experts.SigmoidExperts):
    """Experts without a gate. With an `expert_width`, they work in a narrower space than the hidden state's."""

    latent_bias: bool
    input_projections = ("up",)

    def parameters(self, width: int) -> int:
        return super().parameters(width) + 2 * (self.expert_width or 0) * width

    def expand(self, net: Recorder, project: Callable[[str], int]) -> int:
        return net.graph.squared_relu(project("up"))

    def run_experts(self, net: Recorder, router_input: int, x: int, name: str) -> int:
        if not (latent := self.expert_width):
            return super().run_experts(net, router_input, x, name)
        narrow = net.linear(x, net.width, f"{name}.fc1_latent_proj", latent, self.latent_bias)
        mixed = super().run_experts(net, router_input, narrow, name)
        return net.linear(mixed, latent, f"{name}.fc2_latent_proj", net.width, self.latent_bias)


class NemotronH(Llama):
    model_type = "nemotron_h"
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
    }
    implements = ("partial_rotary_factor",)  # Published configs have it, although the model has no RoPE.
    gguf = GgufLayout(
        "nemotron_h",
        _GGUF_NAMES,
        interleaves_rope=True,
        skipped_prefixes=(*ENCODER_PREFIXES, "mtp."),
        aliases=("nemotron_h_moe", "nemotron_h_omni"),
        pre_tokenizer="pixtral",
    )
    siblings: ClassVar = {}

    def __init__(self, config: Config) -> None:
        config.require({"mamba_hidden_act": ["silu"], "mlp_hidden_act": ["relu2"], "sliding_window": []})
        config.require({"attention_bias": [False], "block_configs": [], "mamba_dt_limit": []})
        self._kinds = _block_kinds(config)
        epsilon = config.fraction("layer_norm_epsilon")
        super().__init__(config | {"num_hidden_layers": len(self._kinds), "rms_norm_eps": epsilon})

    @property
    def num_kv_layers(self) -> int:
        return max(index + 1 for index, kind in enumerate(self._kinds) if kind in (FULL, LINEAR))

    def mixers(self, config: Config, count: int) -> Sequence[Mixer]:
        attention = replace(self.attention(config | {"partial_rotary_factor": 1}, is_sliding=False), rope=None)
        translated = {ours: config.values.get(theirs) for ours, theirs in _MAMBA_KEYS.items()}
        by_kind: dict[str, Mixer] = {FULL: attention, LINEAR: mamba.parse_mamba(config | translated, self.norm.epsilon)}
        return [by_kind.get(kind, _ABSENT) for kind in self._kinds]

    def feed_forwards(self, config: Config, count: int) -> Sequence[FeedForward]:
        by_kind: dict[str, FeedForward] = {}
        if _MLP in self._kinds:
            by_kind[_MLP] = _SquaredReluMlp(config.size("intermediate_size"), config.flag("mlp_bias"))
        if _MOE in self._kinds:
            by_kind[_MOE] = _mixture(config)
        return [by_kind.get(kind, _ABSENT) for kind in self._kinds]

    def record_layers(self, net: Recorder, hidden: int) -> int:
        for index, (mixer, feed_forward) in enumerate(self.layers):
            name, block = f"model.layers.{index}", feed_forward if mixer is _ABSENT else mixer
            normed = self.norm.record(net, net.add_hidden_state(hidden), f"{name}.norm")
            hidden = net.graph.add(hidden, block.record(net, normed, f"{name}.mixer"))
            hidden = self.drop_unneeded_rows(net, hidden, index)
        return hidden

    @classmethod
    def restate_safetensors(cls, tensors: Iterable[Tensor]) -> Iterable[Tensor]:
        own = (tensor for tensor in tensors if not MTP_PREFIX.match(tensor.name))
        return renamed(own, {"backbone.": "model.", "embeddings.": "embed_tokens.", "norm_f.": "norm."})

    @classmethod
    def gguf_layout(cls, keys: GgufSettings) -> GgufLayout:
        """llama.cpp's converter permutes Q and K, and always writes this key. Ollama's does neither.

        Without RoPE the order changes no score, but an adapter's rows must match it.
        """
        return cls.gguf._replace(interleaves_rope="rope.scaling.finetuned" in keys)

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        """In GGUF, a layer with neither KV heads nor a feed-forward size is Mamba-2."""
        kv_heads, ffn_sizes = keys.by_layer("attention.head_count_kv"), keys.by_layer("feed_forward_length")
        keys.override("attention.head_count_kv", max(kv_heads))
        keys.override("feed_forward_length", max(ffn_sizes))
        keys.override("rope.dimension_count", keys.size("attention.key_length"))
        keys.ignore("expert_shared_count")
        if (epsilon := "attention.layer_norm_rms_epsilon") not in keys:
            keys.override(epsilon, keys.get("attention.layer_norm_epsilon", float))
        has_experts = keys.get("expert_count", int, 0) > 0
        feed_forward = _MOE if has_experts else _MLP
        kinds = [
            feed_forward if size else FULL if heads else LINEAR for heads, size in zip(kv_heads, ffn_sizes, strict=True)
        ]
        config = super().from_gguf(keys) | {_MAMBA_KEYS[key]: value for key, value in mamba.from_gguf(keys).items()}
        count = keys.layers - keys.get("nextn_predict_layers", int, 0)
        config |= {
            "num_hidden_layers": count,
            "layers_block_type": kinds[:count],
            "layer_norm_epsilon": config["rms_norm_eps"],
            "mlp_bias": keys.has_tensor_ending(("ffn_up.bias", "ffn_up_shexp.bias")),
        }
        return config | (_experts_from_gguf(keys) if has_experts else {})


def _block_kinds(config: Config) -> list[str]:
    key = "layers_block_type" if "layers_block_type" in config else "hybrid_override_pattern"
    if not isinstance(listed := config.values.get(key), str | list):
        raise checks.invalid_value(key, "a kind of block for each layer", listed)
    (config | {key: list(listed)}).by_layer(key, len(listed), list(_KINDS))
    kinds = [_KINDS[entry] for entry in listed]
    if not {FULL, LINEAR} & set(kinds):
        raise checks.invalid_value(key, "a pattern with attention or Mamba-2 in it", listed)
    return kinds


def _mixture(config: Config) -> FeedForward:
    sizes, bias = experts.read_sizes(config, "moe_intermediate_size"), config.flag("mlp_bias")
    return _SquaredReluExperts(
        *sizes,
        **experts.read_routing(config, *sizes[:2]),
        shared_experts=_SquaredReluMlp(config.size("moe_shared_expert_intermediate_size"), bias),
        expert_width=config.size("moe_latent_size") if "moe_latent_size" in config else None,
        latent_bias=bias,
    )


def _experts_from_gguf(keys: GgufSettings) -> dict[str, Any]:
    keys.require_neutral("expert_gating_func", experts.GGUF_SIGMOID)
    # Ollama's files have the latent size only as a tensor's shape.
    latent = next((each.shape[0] for name, each in keys.tensors.items() if name.endswith("latent_in.weight")), 0)
    sizes = {
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.get("moe_latent_size", int, latent) or None,
    }
    return sizes | experts.counts_from_gguf(keys) | experts.routing_from_gguf(keys)
