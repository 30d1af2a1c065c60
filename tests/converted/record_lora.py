"""Records the logprobs that PEFT and llama.cpp give for tiny random models with random adapters.

It needs `peft`, which the tests do not. From `tests`:

    python -m converted.record_lora LLAMA_CPP_SOURCE ITS_PROGRAMS [CASE...]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.numpy import load_file

from converted import record
from converted.record import CONTEXT, llama_cpp_logprobs, run, top_logprobs
from support.lora import PREFIX, RECORDINGS, recordings, write_adapter
from support.models import ARCHITECTURES, VOCAB_SIZE, edited_copy, model_class, write_tiny

TOKENS = [7 + index * 37 % 250 for index in range(CONTEXT)]
_SOME = {"target_modules": ["q_proj", "v_proj", "up_proj"]}
_TIED = {"tie_word_embeddings": True}
# The settings of a Llama, and of its adapter.
SETTINGS = {
    "rslora": ({}, _SOME | {"use_rslora": True}),
    "patterns": (
        {},
        _SOME | {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"^model.layers.1.mlp.up_proj": 11, "[qv]_proj": 2}},
    ),
    "high rank": ({}, _SOME | {"rank_pattern": {"q_proj": 40, "v_proj": 33}, "lora_bias": True}),
    "one layer": ({}, {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]}),
    "biases": ({"attention_bias": True, "mlp_bias": True}, _SOME | {"lora_bias": True, "bias": "all"}),
    "saved modules": ({}, _SOME | {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
    "saved tied embedding": (_TIED, _SOME | {"modules_to_save": ["embed_tokens"]}),
    "saved tied head": (_TIED, _SOME | {"modules_to_save": ["lm_head"]}),
    "tied tables": (_TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved base layers": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "more tokens": ({}, _SOME),
}
# These adapt the models of `record.CASES`, and go through llama.cpp's converter too.
CONVERTED = ["phi4", "qwen35", "qwen3next", "lfm2", "gemma4-edge", "mixtral"]
# And these adapt a GGUF file with PEFT's own files alone.
UNCONVERTED = ["llama-fused", "granite4-dense", "deepseek-v3"]
CASES = [*ARCHITECTURES, *SETTINGS, *(f"{name}.gguf" for name in CONVERTED + UNCONVERTED)]


def write_base(case, folder):
    if case.endswith(".gguf"):
        record.write_folder(case.removesuffix(".gguf"), 32, folder)
        return folder
    return write_tiny(folder, **SETTINGS[case][0]) if case in SETTINGS else write_tiny(folder, case)


def logprobs_of(logits):
    """As many rows as llama.cpp reports, in the same form."""
    return top_logprobs(torch.as_tensor(logits)[CONTEXT // 2 : -1].log_softmax(-1).numpy())


def load_base(case, folder):
    model = model_class(case).from_pretrained(folder)
    if case == "more tokens":
        model.resize_token_embeddings(VOCAB_SIZE + 2, mean_resizing=False)
    return model


def all_layers(case, model):
    """Every linear layer and the embedding, without those of a vision encoder."""
    kinds = ("Linear", "Conv1D")
    linear = [name for name, each in model.named_modules() if type(each).__name__ in kinds and "vision" not in name]
    embedding = [name for name, each in model.named_modules() if each is model.get_input_embeddings()]
    # llama.cpp's converter cannot reorder the first one's factors, and its graph applies no adapter to the second.
    left_out = {"qwen3next.gguf": ("qkvz",), "gemma4-edge.gguf": ("model_projection",)}
    if model.config.model_type == "nemotron_h":  # PEFT refuses these, since Mamba's fused kernel would bypass them.
        left_out[case] = ("out_proj",)
    return [name for name in linear + embedding if not name.endswith(left_out.get(case, ()))]


def record_case(case, source, programs, folder):
    from peft import LoraConfig, PeftModel, get_peft_model

    base, adapter = write_base(case, folder / "base"), folder / "adapter"
    model = load_base(case, base)
    settings = SETTINGS[case][1] if case in SETTINGS else {"target_modules": all_layers(case, model)}
    wrapped = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, **settings))
    wrapped.save_pretrained(adapter, save_embedding_layers=case in ("saved base layers", "more tokens"))
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    saved = load_file(adapter / "adapter_model.safetensors")
    shapes = {name.removeprefix(PREFIX): values.shape for name, values in saved.items()}
    recorded = {"case": case, "config": config, "shapes": shapes, "tokens": TOKENS}
    write_adapter(adapter, config, shapes)
    if is_converted := case.removesuffix(".gguf") in CONVERTED and case.endswith(".gguf"):
        path = RECORDINGS.with_name(case)
        # This converter has no --no-mtp, and insists that a Qwen has such layers.
        stated = edited_copy(base, folder / "stated", mtp_num_hidden_layers=1)
        run(sys.executable, source / "convert_lora_to_gguf.py", adapter, "--base", stated, "--outfile", path)
    if is_converted and "qwen" not in case:  # llama.cpp cannot apply an adapter to those files' fused layers.
        tokens, logprobs = llama_cpp_logprobs(programs, record.HERE / case, folder, "--lora-scaled", f"{path}:0.7")
        recorded |= {"tokens": tokens, "llama.cpp at 0.7": top_logprobs(logprobs)}
    with torch.no_grad():
        logits = PeftModel.from_pretrained(load_base(case, base), adapter)(torch.tensor([recorded["tokens"]])).logits
    return recorded | {"peft": logprobs_of(logits[0])}


def main(source, programs, cases):
    recorded = recordings() if cases else {}
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            recorded[case] = record_case(case, source, programs, Path(scratch))
        lines = (json.dumps(each, separators=(",", ":")) + "\n" for each in recorded.values())
        RECORDINGS.write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
