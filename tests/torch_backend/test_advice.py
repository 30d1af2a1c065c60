"""A refusal names the PyTorch backend only for a model that it runs."""

import sys

import gguf
import pytest

from forecheck import Engine, ModelError
from forecheck.checkpoints.gguf.advice import TORCH_ARCHITECTURES
from support.gguf_files import write_gguf
from support.models import edited_copy, write_tiny

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 16, "max_position_embeddings": 128, "pad_token_id": None}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
SETTINGS = {
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4},
    "olmoe": {"num_experts": 8},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8},
}


def refusal_of(architecture, tiny, tmp_path):
    with pytest.raises(ModelError) as raised:
        Engine(write_gguf(tiny, tmp_path / "model.gguf", metadata={"general.architecture": architecture}), None)
    return str(raised.value)


@pytest.mark.parametrize(("architecture", "model_type"), TORCH_ARCHITECTURES.items())
def test_the_advice_for_a_gguf_architecture_works(tiny, tmp_path, architecture, model_type):
    assert architecture in gguf.MODEL_ARCH_NAMES.values()
    assert "run on the PyTorch backend" in refusal_of(architecture, tiny, tmp_path)
    folder = write_tiny(tmp_path / "folder", model_type, **SIZES | SETTINGS.get(model_type, {}))
    engine = Engine(folder, None, device="cpu", threads=1)
    assert engine.info.backend == "torch"
    assert len(engine.generate("hi", max_tokens=2, ignore_eos=True).token_ids) == 2


@pytest.mark.parametrize("architecture", ["mamba2", "rwkv7", "modern-bert", "t5"])
def test_other_architectures_get_no_such_advice(tiny, tmp_path, architecture):
    assert "lacks. Use another model" in refusal_of(architecture, tiny, tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mamba"},
        {"model_type": "rwkv"},
        {"model_type": "t5", "is_encoder_decoder": True},
        {"quantization_config": {"quant_method": "awq"}},
    ],
    ids=str,
)
def test_installing_pytorch_is_not_advised_for_a_model_that_it_refuses(tiny, tmp_path, monkeypatch, changes):
    folder = edited_copy(tiny, tmp_path, **changes)
    with pytest.raises(ModelError, match=r"cannot roll back|no causal model|quantization_config"):
        Engine(folder, None)
    monkeypatch.setitem(sys.modules, "forecheck.engine.loading.torch_platform", None)
    with pytest.raises(ModelError, match="PyTorch backend would refuse") as raised:
        Engine(folder, None)
    assert "pip install" not in str(raised.value)
