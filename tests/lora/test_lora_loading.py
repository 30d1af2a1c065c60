"""The ways to name an adapter, and what it changes in an engine beside the logits."""

import json
import shutil

import gguf
import pytest

from converted.record import HERE
from forecheck import Engine, ModelError, OptionError, pull
from support.gguf_files import write_gguf
from support.heads import Pair
from support.lora import LORA, factor_shapes, recordings, write_adapter
from support.models import OTHER_MERGES, VOCAB_SIZE, byte_tokenizer
from support.scripts import fix_costs, outcome
from support.streaming import streamed_engine

Q = factor_shapes("model.layers.0.self_attn.q_proj", 72, 72) | factor_shapes("model.layers.0.self_attn.v_proj", 24, 72)
OPTIONS = {"seed": 0, "max_tokens": 24, "ignore_eos": True, "logprobs": 2}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def adapter(tiny, tmp_path):
    return write_adapter(tmp_path / "adapter", LORA | {"base_model_name_or_path": str(tiny)}, Q)


def answer(engine, prompt="hello world", **options):
    return outcome(engine.generate(prompt, **OPTIONS | options))


def test_an_adapter_as_the_model_gets_its_base(tiny, adapter):
    engine = Engine(adapter, None)
    assert (engine.info.model, engine.info.lora) == (str(tiny), {str(adapter): 1})
    assert answer(engine) == answer(Engine(tiny, None, lora=adapter)) != answer(Engine(tiny, None))


def test_scale_zero_is_the_base(tiny, adapter):
    assert answer(Engine(tiny, None, lora={adapter: 0})) == answer(Engine(tiny, None))


def test_a_target_that_drafts_for_itself_does_so_with_its_adapter(tiny, adapter):
    engine = fix_costs(Engine(tiny, tiny, lora={adapter: 4}))
    result = engine.generate("hello world", **OPTIONS, speculation=3)
    assert outcome(result) == answer(engine, speculation="off")
    assert result.stats.accepted == result.stats.drafted > 0


def test_with_a_head(tmp_path):
    pair = Pair(tmp_path, "dspark")
    width = json.loads((pair.model / "config.json").read_text())["hidden_size"]
    adapter = write_adapter(tmp_path / "adapter", LORA, factor_shapes("lm_head", VOCAB_SIZE, width))
    result = fix_costs(Engine(pair.model, pair.draft, lora=adapter)).generate("hello world", **OPTIONS, speculation=3)
    assert outcome(result) == answer(Engine(pair.model, None, lora=adapter), speculation="off")
    assert result.stats.drafted


@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "saved modules"])
def test_streamed(case, tiny, tiny_of, tmp_path):
    base = tiny if case == "saved modules" else tiny_of(case)
    adapter = write_adapter(tmp_path, recordings()[case]["config"], recordings()[case]["shapes"])
    with streamed_engine(base, None, lora=adapter) as engine:
        assert answer(engine) == answer(Engine(base, None, lora=adapter))


def test_whole_tensors_replace_those_of_a_gguf_file(tiny, tmp_path):
    recorded = recordings()["saved modules"]
    adapter = write_adapter(tmp_path / "adapter", recorded["config"], recorded["shapes"])
    file, plain = write_gguf(tiny, tmp_path / "tiny.gguf"), {"temperature": 0, "logprobs": None}
    assert answer(Engine(file, None, lora=adapter), **plain) == answer(
        Engine(tiny, None, lora=adapter, weights="f32"), **plain
    )


def test_the_disk_cache_is_shared_only_by_the_same_adapters_at_the_same_scales(tiny, adapter, tmp_path):
    def cached_tokens(lora):
        with Engine(tiny, None, lora=lora, prompt_cache=tmp_path / "cache") as engine:
            return engine.generate([9] * 130, max_tokens=1).stats.cached_tokens

    other = write_adapter(tmp_path / "other", LORA, Q, seed=1)
    choices = [None, adapter, other, {adapter: 0.5}, {adapter: 1, other: 2}, {other: 1, adapter: 2}]
    assert [cached_tokens(lora) for lora in choices] == [0] * len(choices)
    assert cached_tokens(adapter) >= 128
    (adapter / "adapter_config.json").write_text(json.dumps(LORA | {"lora_alpha": 6}))
    assert cached_tokens(adapter) == 0


def test_its_own_template_tokens_and_defaults_apply(tiny, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", LORA, recordings()["more tokens"]["shapes"])
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|arr|>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    (adapter / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "<|arr|>"}')
    (adapter / "generation_config.json").write_text('{"top_k": 7}')
    engine = Engine(tiny, None, lora=adapter)
    assert engine.encode(HELLO) == [*engine.encode("hello"), VOCAB_SIZE]
    assert engine.generate(HELLO, logit_bias={VOCAB_SIZE: 99}, max_tokens=2).finish_reason == "stop"
    assert engine.model_info.sampling_defaults == {"top_k": 7}

    other = write_adapter(tmp_path / "other", LORA, Q)
    shutil.copy(tiny / "tokenizer_config.json", other)
    with pytest.raises(OptionError, match="differ in their chat templates"):
        Engine(tiny, None, lora=[adapter, other])
    chosen = Engine(tiny, None, lora=[adapter, other], chat_template="{{ messages[0].content }}")
    assert chosen.encode(HELLO) == engine.encode("hello")


def test_a_token_without_an_embedding_is_refused(tiny, adapter):
    (adapter / "added_tokens.json").write_text('{"<|arr|>": 268}')
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        Engine(tiny, None, lora=adapter)
    byte_tokenizer([*OTHER_MERGES, ("x", "y")]).save(str(adapter / "tokenizer.json"))
    with pytest.raises(ModelError, match="adds the token 'xy', but has no embedding"):
        Engine(tiny, None, lora=adapter)


def test_a_vision_encoders_tensors_are_reported(tiny_of, tmp_path, caplog):
    shapes = factor_shapes("model.language_model.layers.0.mlp.up_proj", 100, 72) | factor_shapes("model.visual.q", 8, 8)
    Engine(tiny_of("gemma3_text"), None, lora=write_adapter(tmp_path, LORA, shapes))
    assert "2 tensors outside the language model, such as model.visual.q" in caplog.text


@pytest.mark.parametrize(
    ("settings", "shapes", "message"),
    [
        ({"use_dora": True}, Q, r"use_dora to True \(DoRA\).*merge_and_unload"),
        ({"alora_invocation_tokens": [1]}, Q, r"\(aLoRA\).*Run it with PEFT"),
        ({"target_parameters": ["gate_up_proj"]}, Q, "an adapter on experts"),
        ({"init_lora_weights": "pissa"}, Q, "init_lora_weights to 'pissa'"),
        ({"layer_replication": [[0, 1]]}, Q, "layer_replication"),
        ({"trainable_token_indices": [0]}, Q, "trainable_token_indices"),
        ({"next_years_idea": 2}, Q, "next_years_idea"),
        ({"peft_type": "IA3"}, Q, "peft_type to 'IA3'"),
        ({"lora_parameters": {}}, Q, "MLX"),
        ({"r": 4}, Q, "r must be 3, the rank of the tensors"),
        ({"lora_alpha": "5"}, Q, "lora_alpha must be a number"),
        ({"alpha_pattern": {"(": 1}}, Q, "a regular expression"),
        ({}, {}, "no tensors"),
        ({}, dict(list(Q.items())[:1]), "lacks its other factor"),
        ({}, Q | {"model.layers.0.self_attn.q_proj.lora_magnitude_vector": [72]}, "lora_magnitude_vector"),
        ({}, Q | {"score.weight": [2, 72]}, "score.weight, which this model lacks"),
        ({}, Q | {"model.norm.weight": [64]}, "another model: it has model.norm.weight"),
        ({}, factor_shapes("model.layers.0.mlp.experts.0.up_proj", 8, 8), "adapts experts"),
        ({}, factor_shapes("model.layers.2.mlp.up_proj", 100, 72), "another model: this one has no model.layers.2"),
        ({}, factor_shapes("model.layers.1.mlp.up_proj", 100, 64), r"another model.*\(100, 64\).*\(100, 72\)"),
        ({}, factor_shapes("model.norm", 72, 72), "adapts model.norm, which is not supported"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tiny, tmp_path, settings, shapes, message):
    with pytest.raises(ModelError, match=message):
        Engine(tiny, None, lora=write_adapter(tmp_path, LORA | settings, shapes))


def test_wrong_files_are_refused(tiny, adapter, tmp_path):
    saved, converted = write_adapter(tmp_path / "saved", LORA, {"model.norm.weight": [72]}), HERE / "lora"
    for model, lora, message in [
        (tiny, tiny, "has no adapter_config.json"),
        (tiny, HERE / "mixtral.gguf", "is no adapter"),
        (tiny, converted / "phi4.gguf", "another model: its architecture is 'phi3'"),
        (tiny, converted / "mixtral.gguf", "another model: it has"),
        (converted / "mixtral.gguf", None, "Give it as --lora"),
        (saved, None, "does not name its base model"),
        (tiny, {saved: 0.5}, "model.norm.weight, which cannot be scaled"),
        (tiny, [saved, shutil.copytree(saved, tmp_path / "copy")], "Both .* replace model.norm.weight"),
        (HERE / "qwen35.gguf", saved, "GGUF may store in another way"),
        (write_adapter(tmp_path / "loop", LORA | {"base_model_name_or_path": str(adapter)}, Q), None, "adapter too"),
    ]:
        with pytest.raises(ModelError, match=message):
            Engine(model, None, lora=lora)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(ModelError, match="Pickled weights"):
        Engine(tiny, None, lora=adapter)


def test_an_activated_lora_is_refused_in_gguf_too(tiny, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "alora.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_array("adapter.alora.invocation_tokens", [1, 2])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(ModelError, match=r"sets adapter\.alora\.invocation_tokens"):
        Engine(tiny, None, lora=tmp_path / "alora.gguf")


def test_wrong_arguments_are_refused(tiny, adapter):
    for lora in (3, "", [adapter, 0.5], {adapter: "1"}, {adapter: float("nan")}, [adapter, adapter]):
        with pytest.raises(OptionError) as raised:
            Engine(tiny, None, lora=lora)
        assert raised.value.param == "lora"
    with pytest.raises(OptionError, match="native backend and the CPU only"):
        Engine(tiny, None, lora=adapter, backend="torch")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_from_the_hub_and_then_offline(hub, monkeypatch, tiny, adapter, is_mirror):
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    expected = answer(Engine(adapter, None), HELLO)
    hub.connect(monkeypatch)
    hub.files, hub.is_mirror = {path.name: path.read_bytes() for path in adapter.iterdir()}, is_mirror
    assert pull("owner/open", None).model == str(tiny)
    assert answer(Engine(tiny, None, lora="owner/open"), HELLO) == expected
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert answer(Engine("owner/open", None), HELLO) == expected


def test_a_gguf_adapter_from_the_hub(hub, monkeypatch):
    base, file = HERE / "mixtral.gguf", HERE / "lora" / "mixtral.gguf"
    hub.connect(monkeypatch)
    hub.files = {"owl-f16.gguf": file.read_bytes()}
    assert answer(Engine(base, None, lora="owner/open")) == answer(Engine(base, None, lora=file))


def test_another_fine_tune_as_the_base_gets_a_warning(hub, monkeypatch, tmp_path, caplog):
    hub.connect(monkeypatch)
    for base, warns in [("unsloth/Open-bnb-4bit", False), ("owner/open-instruct", True)]:
        Engine("owner/open", None, lora=write_adapter(tmp_path / "lora", LORA | {"base_model_name_or_path": base}, Q))
        assert (f"was trained on {base}" in caplog.text) == warns


def test_the_flags_and_the_load_line(hub, tiny, adapter, tmp_path):
    def run(*flags):
        return hub.run_in_process("generate", "hi", "--model", str(tiny), "--max-tokens", "1", *flags).stderr

    other = write_adapter(tmp_path / "a,b", LORA, Q)
    assert f"q8_0 weights, LoRA {other}, " in run("--lora", str(other))
    assert f"LoRA {adapter} at scale 2, " in run("--lora", f"{adapter},{adapter}")
    assert f"LoRA {adapter} at scale 0.5, LoRA {other} at scale -1" in run("--lora-scaled", f"{adapter}:0.5,{other}:-1")
    assert "as in my-lora:0.5" in run("--lora-scaled", str(adapter))
