"""Safetensors that transformers stores under other names or the other way round."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Gemma3Config, GPT2Config

from forecheck.models.checkpoint import open_checkpoint
from support.models import byte_tokenizer


def read_back(folder, config, stored):
    config.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    tensors = open_checkpoint(str(folder)).tensors()
    return {t.name: np.concatenate([rows.copy() for _, rows in t.float_chunks()]).reshape(t.shape) for t in tensors}


@pytest.mark.parametrize("prefix", ["", "transformer."])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gpt2_matrices_are_outputs_by_inputs(tmp_path, prefix, dtype):
    torch.manual_seed(0)
    config = GPT2Config(n_embd=8, n_head=2, n_layer=1, n_positions=6, vocab_size=20)
    body = AutoModelForCausalLM.from_config(config, dtype=dtype).transformer
    masks = {"h.0.attn.bias": torch.ones(1, 1, 6, 6), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    found = read_back(tmp_path, config, {prefix + name: tensor for name, tensor in (body.state_dict() | masks).items()})
    assert found.keys() == body.state_dict().keys()
    assert np.array_equal(found["wpe.weight"], body.wpe.weight.detach().float())
    for name in ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]:
        matrix = found[f"h.0.{name}.weight"]
        outputs = body.h[0].get_submodule(name)(torch.eye(matrix.shape[1], dtype=dtype))
        assert np.array_equal(matrix, outputs.detach().float().T)


@pytest.mark.parametrize(
    "names",
    [
        ["language_model.model.norm", "language_model.lm_head", "vision_tower.a", "multi_modal_projector.b"],
        ["model.language_model.norm", "lm_head", "model.vision_tower.a", "model.multi_modal_projector.b"],
    ],
)
def test_multimodal_gemma_shows_its_language_model_alone(tmp_path, names):
    stored = {f"{name}.weight": torch.tensor([float(index)]) for index, name in enumerate(names)}
    assert read_back(tmp_path, Gemma3Config(), stored) == {"model.norm.weight": 0, "lm_head.weight": 1}
