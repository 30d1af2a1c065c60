"""Models by Ollama's names. The store is laid out as Ollama 0.24 writes it."""

import codecs
import hashlib
import json

import pytest

import forecheck
from forecheck import Engine, ModelError
from forecheck.checkpoints import hub
from forecheck.checkpoints.model_names import HubName
from forecheck.checkpoints.resolve import resolve
from support.gguf_files import write_gguf
from support.models import edited_copy
from support.servers import serving

HELLO = [{"role": "user", "content": "hello"}]
SYSTEM = {"role": "system", "content": "You are an owl."}


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return write_gguf(tiny, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture
def create(file, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()

    def create(place="registry.ollama.ai/library/owl/latest", **layers):
        listed = []
        for kind, value in ({"model": file.read_bytes()} | layers).items():
            data = (
                value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
            )
            digest = hashlib.sha256(data).hexdigest()
            (tmp_path / "blobs" / f"sha256-{digest}").write_bytes(data)
            listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest = tmp_path / "manifests" / place
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
        return manifest

    return create


@pytest.mark.parametrize(
    ("place", "listed", "others"),
    [
        ("registry.ollama.ai/library/owl/latest", "owl:latest", ["owl", "OWL", "library/owl"]),
        ("registry.ollama.ai/library/owl3.2/1b-q8_0", "owl3.2:1b-q8_0", ["https://ollama.com/library/owl3.2:1b-Q8_0"]),
        ("registry.ollama.ai/someone/owl/latest", "someone/owl:latest", ["someone/owl"]),
        ("hf.co/Owner/Owl-GGUF/Q4_K_M", "hf.co/Owner/Owl-GGUF:Q4_K_M", ["owner/owl-gguf:q4_k_m"]),
    ],
)
def test_names(create, place, listed, others):
    create(place)
    assert [(each.name, each.runs_as) for each in forecheck.local_models() if each.store == "ollama"] == [
        (listed, "native")
    ]
    assert {Engine(name, None).info.model for name in [listed, *others]} == {listed}


def test_the_stored_settings_apply_unless_a_request_has_its_own(create, file):
    earlier = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Who."}]
    stored = {
        "temperature": 1.5,
        "repeat_penalty": 1.3,
        "repeat_last_n": -1,
        "seed": 4,
        "num_predict": 30,
        "num_ctx": 8,
    }
    create(params=stored, system=SYSTEM["content"], messages=earlier)
    engine, bare = Engine("owl", None), Engine(file, None)
    same = {"temperature": 1.5, "repetition_penalty": 1.3, "seed": 4, "max_tokens": 30, "top_k": 40, "top_p": 0.9}
    same |= {"min_p": 0, "repetition_window": 0}
    assert engine.generate(HELLO).token_ids == bare.generate([SYSTEM, *earlier, *HELLO], **same).token_ids
    own = {"role": "system", "content": "Be brief."}
    expected = bare.generate([own, *earlier, *HELLO], **same | {"seed": 5})
    assert engine.generate([own, *HELLO], seed=5).token_ids == expected.token_ids
    assert engine.encode("hello") == bare.encode("hello")


@pytest.mark.parametrize(
    ("params", "changes"),
    [
        ({}, {}),
        ({"num_predict": 0, "top_p": 0, "seed": -1}, {"top_k": 1, "top_p": 1}),
        ({"seed": 4294967295}, {}),
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"repeat_last_n": 8}, {"repetition_window": 8}),
        ({"repeat_last_n": 0, "repeat_penalty": 1.2, "presence_penalty": 1.5}, {}),
        ({"presence_penalty": 1.5}, {"presence_penalty": 1.5, "penalties_share_window": True}),
        ({"mirostat": 2, "tfs_z": 0.5, "typical_p": 1}, {}),  # Ollama ignores the first two as well.
    ],
    ids=str,
)
def test_each_parameter_lies_over_ollamas_defaults(create, params, changes):
    create(params=params)
    defaults = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_window": 64, "temperature_last": True}
    assert Engine("owl", None).model_info.sampling_defaults == defaults | changes


def test_the_files_keys_lie_between_ollamas_defaults_and_its_parameters(create, tiny, tmp_path):
    keys = {"temp": 0.6, "top_k": 20, "penalty_repeat": 1.2, "penalty_last_n": 0}
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    model = write_gguf(tiny, tmp_path / "keys.gguf", metadata=metadata).read_bytes()
    create(model=model, params={"top_k": 5, "repeat_last_n": 8})
    expected = {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2, "repetition_window": 8}
    assert Engine("owl", None).model_info.sampling_defaults == expected | {"temperature_last": True}


def test_a_name_that_the_hub_has_is_not_taken_by_another_tag(create, monkeypatch):
    create("registry.ollama.ai/library/owl/mine")
    monkeypatch.setattr(hub, "is_reachable", lambda repository: True)
    monkeypatch.setattr(hub, "list_files", lambda name: ["model.safetensors"])
    assert resolve("owl") == HubName("owl")


def test_stored_stop_strings_reach_the_server(create, file):
    stop = next(
        each for each in Engine(file, None).generate(HELLO, temperature=0, max_tokens=30).text if each.isalnum()
    )
    create(params={"stop": [stop], "temperature": 0})
    with serving("-m", "owl", "--draft", "none") as server:
        assert stop not in server.ollama.chat("owl", HELLO, options={"num_predict": 30}).message.content
        assert stop in server.ollama.chat("owl", HELLO, options={"num_predict": 30, "stop": ["zzz"]}).message.content


def test_a_template_in_go_is_known_by_its_markers_or_else_named(create, tiny, tmp_path, caplog):
    bare = edited_copy(tiny, tmp_path / "bare", "tokenizer_config.json", chat_template=None)
    model = write_gguf(bare, tmp_path / "bare.gguf").read_bytes()
    create(model=model, template="{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}")
    engine = Engine("owl", None)
    assert engine.decode(engine.encode(HELLO)) == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    create(model=model, template="{{ .System }} USER: {{ .Prompt }}")
    assert not Engine("owl", None).info.has_chat_template
    assert "--chat-template" in caplog.text


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"adapter": b"GGUF"}, "LoRA adapter"),
        ({"params": b'{"top_k": '}, "params cannot be read"),
        ({"params": {"top_p": 7}}, "parameters of owl:latest: top_p"),
        ({"params": {"top_k": "many"}}, "parameters of owl:latest: top_k"),
        ({"params": {"typical_p": 0.7}}, "owl:latest sets typical_p to 0.7"),
        ({"params": {"stop": 3}}, "parameters of owl:latest: stop"),
        ({"messages": ["hi"]}, "has no role"),
    ],
)
def test_what_cannot_be_honoured_is_refused(create, layers, message):
    create(**layers)
    with pytest.raises(ModelError, match=message):
        Engine("owl", None)


def test_a_damaged_store(create, tmp_path):
    manifest = create()
    manifest.write_bytes(codecs.BOM_UTF8 + manifest.read_bytes() + b"\r\n")
    Engine("owl", None)
    next((tmp_path / "blobs").iterdir()).unlink()
    with pytest.raises(ModelError, match=r"is missing\. Pull or create it again"):
        Engine("owl")
    for text in ["", "[]", '{"layers": [{"mediaType": "a.model", "digest": "../../x"}]}']:
        manifest.write_text(text)
        (listed,) = (each for each in forecheck.local_models() if each.store == "ollama")
        assert (listed.runs_as, "is no manifest" in listed.note) == (None, True)


@pytest.mark.parametrize("name", ["owl", "owl:7b"])
def test_another_tag_is_suggested(create, name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    create("registry.ollama.ai/library/owl/1b")
    with pytest.raises(ModelError, match=f"It has owl:1b. Run `ollama pull {name}`"):
        Engine(name)
