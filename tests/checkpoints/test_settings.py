"""A setting that changes the arithmetic and is not implemented is refused by name."""

import json

import pytest

from converted.record import HERE
from forecheck import Engine, ModelError
from support.gguf_files import edited_gguf
from support.models import LONGROPE, edited_copy


@pytest.mark.parametrize(
    ("architecture", "changes", "cause"),
    [
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_divisors": [1.0]}, "rope_divisors"),
        ("llama", {"rope_parameters": {"rope_theta": 1}}, "rope_theta"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mistral", {"hidden_act": "relu"}, "hidden_act"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1, "mscale_all_dim": -2}}, "mscale_all_dim"),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, "mrope"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["full_attention", []]}, "layer_types"),
        ("qwen3", {"attention_bias": True}, "q_proj.bias"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3_text", {"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}, "dynamic"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"partial_rotary_factor": 0.5}}}, "partial_rotary"),
        ("gemma3_text", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("ministral3", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "original_max_position_embeddings"),
        ("ministral3", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act"),
        ("phi3", {"rope_parameters": LONGROPE | {"short_factor": [1.0]}}, "short_factor"),
        ("phi3", {"rope_parameters": LONGROPE | {"long_mscale": 1.2}}, "long_mscale"),
        ("qwen3_next", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_next", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("lfm2_moe", {"routed_scaling_factor": 0}, "routed_scaling_factor"),
        ("lfm3", {"layer_types": ["conv", "conv", "linear_attention"]}, "linear_attention"),
        ("granitemoehybrid", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granitemoehybrid", {"mamba_n_groups": 3}, "Mamba heads"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"layers_block_type": ["mlp", "moe"]}, "layers_block_type"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M*X"}, "'X'"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 4}, "n_group"),
        ("deepseek_v3", {"kv_lora_rank": 40}, "kv_lora_rank"),
        ("deepseek_v3", {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}, "topk_method"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 7}, "n_head"),
    ],
    ids=str,
)
def test_a_setting_is_refused_by_name(tiny_of, tmp_path, architecture, changes, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(edited_copy(tiny_of(architecture), tmp_path, **changes), None, backend="native")


@pytest.mark.parametrize("changes", [{"layer_rope_theta": [500.0, 0]}, {"hidden_activation": "gelu"}], ids=str)
def test_a_setting_of_muse_glimmer_is_refused_by_name(tiny_of, tmp_path, changes):
    text = json.loads((tiny_of("muse_glimmer") / "config.json").read_text())["text_config"]
    with pytest.raises(ModelError, match=next(iter(changes))):
        Engine(edited_copy(tiny_of("muse_glimmer"), tmp_path, text_config=text | changes), None, backend="native")


def test_an_older_file_of_the_large_deepseek_v2_is_refused_for_its_groups(tmp_path):
    older = {"expert_count": 160, "expert_group_count": None, "expert_group_used_count": None}
    metadata = {f"deepseek2.{key}": value for key, value in older.items()}
    with pytest.raises(ModelError, match="group_limited_greedy"):
        Engine(edited_gguf(HERE / "deepseek-v2.gguf", tmp_path / "model.gguf", metadata), None)
