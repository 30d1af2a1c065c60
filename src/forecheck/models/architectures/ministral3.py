"""Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that grow past the context it was trained on."""

from dataclasses import dataclass
from typing import Any, ClassVar

from forecheck import checks
from forecheck.checkpoints.gguf.layout import ENCODER_PREFIXES, GgufLayout
from forecheck.checkpoints.gguf.metadata import Metadata, Value
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.architectures.llama import GGUF_NAMES
from forecheck.models.architectures.mistral import Mistral
from forecheck.models.config import Config
from forecheck.models.layers import Attention
from forecheck.models.recorder import Recorder

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_FROM_OLLAMA_KEYS = {
    "mistral3.rope.scaling.beta_fast": "mistral3.rope.scaling.yarn_beta_fast",
    "mistral3.rope.scaling.beta_slow": "mistral3.rope.scaling.yarn_beta_slow",
    "mistral3.rope.scaling.mscale_all_dim": "mistral3.rope.scaling.yarn_log_multiplier",
    "mistral3.rope.scaling_beta": "mistral3.attention.temperature_scale",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class _PositionScaledAttention(Attention):
    """Attention with its queries multiplied by `Graph.position_scale`."""

    beta: float
    period: int

    def attend(self, net: Recorder, name: str, queries: int, keys: int, values: int) -> int:
        if "position scale" not in net.shared:
            net.shared["position scale"] = net.graph.position_scale(self.beta, self.period)
        return super().attend(net, name, net.graph.multiply(queries, net.shared["position scale"]), keys, values)


class Ministral3(Mistral):
    model_type = "ministral3"
    defaults: ClassVar = {
        **Mistral.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": None,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _DEFAULT_ROPE,
    }
    # Mistral Small 3.1 and 3.2 are stored under this name too, with plain RoPE and no scaling of the queries.
    gguf = GgufLayout(
        "mistral3", GGUF_NAMES, interleaves_rope=True, skipped_prefixes=ENCODER_PREFIXES, pre_tokenizer="tekken"
    )

    def attention(self, config: Config, is_sliding: bool) -> Attention:
        plain, rope = super().attention(config, is_sliding), config | self.rope_settings(config, is_sliding)
        if not (beta := checks.number(key := "llama_4_scaling_beta", rope.values.get(key, 0), 0, 1e3)):
            return plain
        return _PositionScaledAttention(**vars(plain), beta=beta, period=rope.size("original_max_position_embeddings"))

    @classmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        config = super().from_gguf(keys)
        rope = (config["rope_scaling"] or {}) | {
            "mscale": keys.get("rope.scaling.mscale", float, 1.0),
            "mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier", float, 0.0),
            "llama_4_scaling_beta": keys.get("attention.temperature_scale", float, 0.0),
        }
        trained = keys.get("rope.scaling.original_context_length", int, 0) or config["max_position_embeddings"]
        return config | {"rope_scaling": rope | {"original_max_position_embeddings": trained}}

    @classmethod
    def windows_from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        return {"sliding_window": keys.window_with_same_rope() or None}

    @classmethod
    def restate_gguf(cls, metadata: Metadata) -> Metadata:
        """Translates the RoPE keys of Ollama's converter."""
        stored, kind = super().restate_gguf(metadata).values, "mistral3.rope.scaling.type"
        values: dict[str, Value] = {_FROM_OLLAMA_KEYS.get(key, key): value for key, value in stored.items()}
        # It writes an empty string or a zero for a setting that the config lacks.
        if metadata.get(kind, str, "linear") in ("", "default"):
            values[kind] = "none"
        for beta in ("mistral3.rope.scaling.yarn_beta_fast", "mistral3.rope.scaling.yarn_beta_slow"):
            if isinstance(value := values.get(beta), float) and value == 0:
                del values[beta]
        # Its first files of Ministral 3 lack YaRN's keys. The factor is the ratio of the two contexts.
        trained = metadata.get("mistral3.rope.scaling.original_context_length", int, 0)
        if kind not in stored and "mistral3.rope.scaling_beta" in stored and trained > 0:
            values[kind], values["mistral3.rope.scaling.yarn_log_multiplier"] = "yarn", 1.0
            values["mistral3.rope.scaling.factor"] = metadata.get("mistral3.context_length", int) / trained
        return Metadata(metadata.path, values)
