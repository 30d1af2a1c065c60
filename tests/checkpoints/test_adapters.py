"""A model that has an adapter beside it is refused, since it may or may not have that adapter merged in."""

import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from forecheck import Engine, ModelError, local_models, pull
from support.heads import Pair

REFUSAL = r"holds an adapter \(adapter_config.json\) beside a model.*--lora"
ADAPTER = {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b"weights"}


def add_adapter(folder, weights="adapter_model.safetensors"):
    (folder / "adapter_config.json").write_bytes(ADAPTER["adapter_config.json"])
    if weights:
        (folder / weights).write_bytes(b"weights")
    return folder


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"])
def test_beside_a_model(copy, backend, weights):
    with pytest.raises(ModelError, match=REFUSAL):
        Engine(add_adapter(copy, weights), None, backend=backend)


def test_beside_a_draft_or_a_head(tiny, copy, tmp_path):
    pair = Pair(tmp_path, "dspark")
    for model, draft in [(tiny, copy), (pair.model, pair.draft)]:
        with pytest.raises(ModelError, match=REFUSAL):
            Engine(model, add_adapter(draft))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_config_that_a_merge_left_behind_is_no_adapter(copy, backend):
    assert Engine(add_adapter(copy, None), None, backend=backend).info.backend == backend


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_inside_the_models_own_file(copy, backend):
    name = "model.layers.0.self_attn.q_proj.lora_A.weight"
    save_file(load_file(copy / "model.safetensors") | {name: torch.ones(4, 72)}, copy / "model.safetensors")
    with pytest.raises(ModelError, match=name):
        Engine(copy, None, backend=backend)


def test_a_tensor_outside_the_layers_goes_unused_on_pytorch(copy, caplog):
    extra = {"v_head.summary.weight": torch.ones(1, 72)}
    save_file(load_file(copy / "model.safetensors") | extra, copy / "model.safetensors")
    Engine(copy, None, backend="torch")
    assert "go unused, such as v_head.summary.weight" in caplog.text


def test_on_the_hub_before_any_weights_are_fetched(hub, monkeypatch):
    hub.connect(monkeypatch)
    hub.files = hub.files | ADAPTER
    for opening in (Engine, pull):
        with pytest.raises(ModelError, match=REFUSAL):
            opening("owner/open", None)
    assert not hub.sent


def test_a_cached_adapter_config_is_refused_offline_and_in_the_list(hub, monkeypatch):
    hub.connect(monkeypatch)
    hub.files["adapter_config.json"] = ADAPTER["adapter_config.json"]
    assert pull("owner/open", None).model == "owner/open"
    huggingface_hub.hf_hub_download("owner/open", "adapter_config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=REFUSAL):
        Engine("owner/open", None)
    (listed,) = local_models()
    assert (listed.runs_as, "holds an adapter" in listed.note) == (None, True)
