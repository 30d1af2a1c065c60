"""Models by Ollama's names. The store is laid out as Ollama 0.24 writes it."""

import codecs
import hashlib
import json
from types import SimpleNamespace

import pytest

import forecheck
from converted.record import HERE as CONVERTED
from forecheck import Engine, ModelError
from forecheck.checkpoints import hub
from forecheck.checkpoints.model_names import HubName
from forecheck.checkpoints.resolve import resolve
from forecheck.drafting.known_drafts import GENERAL, known_drafts
from forecheck.models.checkpoint import open_checkpoint
from support import go_templates
from support.gguf_files import write_gguf
from support.servers import serving, serving_engine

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
        blobs = {}
        for kind, value in ({"model": file.read_bytes()} | layers).items():
            data = (
                value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
            )
            digest = hashlib.sha256(data).hexdigest()
            (tmp_path / "blobs" / f"sha256-{digest}").write_bytes(data)
            blobs[kind] = {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        manifest = tmp_path / "manifests" / place
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(
            json.dumps({"schemaVersion": 2, "config": blobs.pop("config", None), "layers": [*blobs.values()]})
        )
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


@pytest.fixture
def with_jinja(tiny, tmp_path):
    """Makes a GGUF file with the given Jinja template, or with none."""

    def write(source, **metadata):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
        return write_gguf(
            tiny, tmp_path / "own.gguf", metadata=metadata | {"tokenizer.chat_template": source}
        ).read_bytes()

    return write


def prompt_of(messages=HELLO, name="owl", **options):
    engine = Engine(name, None)
    return engine.decode(engine.encode(messages, **options))


JINJA_WITH_TOOLS = "jinja{# tools #}{{ messages[0].content }}"
JINJA_ROUND_TRIP = JINJA_WITH_TOOLS + "{# tool_calls tool_response #}"
GO_PLAIN = "go{{ .Prompt }}"
GO_WITH_TOOLS = "go{{ if false }}{{ .Tools }}{{ end }}{{ .Prompt }}"
GO_ROUND_TRIP = GO_WITH_TOOLS + "{{ if false }}{{ .ToolCalls }}tool_response{{ end }}"


@pytest.mark.parametrize(
    ("jinja", "layers", "forced", "chosen"),
    [
        (None, {"template": GO_PLAIN}, "", "go"),
        (None, {"prompt": GO_PLAIN}, "", "go"),
        ("jinja{{ messages[0].content }}", {"template": GO_PLAIN}, "", "go"),
        (JINJA_WITH_TOOLS, {}, "", "jinja"),
        (JINJA_WITH_TOOLS, {"template": GO_PLAIN}, "", "jinja"),
        (JINJA_WITH_TOOLS, {"template": GO_WITH_TOOLS}, "", "go"),
        (JINJA_ROUND_TRIP, {"template": GO_WITH_TOOLS}, "", "jinja"),
        (JINJA_ROUND_TRIP, {"template": GO_ROUND_TRIP}, "", "go"),
        (JINJA_WITH_TOOLS + "{# <think></think> #}", {"template": GO_ROUND_TRIP}, "", "go"),
        (JINJA_ROUND_TRIP + "{# <think></think> #}", {"template": GO_ROUND_TRIP}, "", "jinja"),
        (JINJA_WITH_TOOLS, {"template": GO_PLAIN, "config": {"parser": "ministral"}}, "", "go"),
        (
            JINJA_WITH_TOOLS,
            {"template": GO_PLAIN + "{{/*<|start|><|end|>*/}}", "config": {"model_family": "gptoss"}},
            "",
            "go",
        ),
        (JINJA_WITH_TOOLS, {"template": GO_PLAIN}, "1", "go"),
        (JINJA_WITH_TOOLS, {"template": GO_WITH_TOOLS}, "false", "jinja"),
    ],
)
def test_ollamas_rule_chooses_the_template(create, with_jinja, monkeypatch, jinja, layers, forced, chosen):
    monkeypatch.setenv("OLLAMA_GO_TEMPLATE", forced)
    create(model=with_jinja(jinja), **layers)
    assert prompt_of() == f"{chosen}hello"


def test_a_go_template_gets_one_start_token(create, with_jinja):
    for template in ("Translate into French: {{ .Prompt }}", "<s>Translate into French: {{ .Prompt }}"):
        create(model=with_jinja(None, add_bos_token=True), template=template)
        assert prompt_of() == "<s>Translate into French: hello"


def test_thinking_is_turned_off_by_the_go_template_if_the_jinja_one_cannot(create, with_jinja):
    jinja = "{# tools <think></think> #}{% for m in messages %}{{ m.content }};{% endfor %}"
    create("registry.ollama.ai/library/deepseek-r1/latest", model=with_jinja(jinja), template=go_templates.THINKING)
    messages = [*HELLO, {"role": "assistant", "content": "<think>hm</think>\n\nhi"}, *HELLO]
    assert prompt_of(messages, "deepseek-r1") == "hello;hi;hello;"
    off = {"enable_thinking": False}
    assert prompt_of(HELLO, "deepseek-r1", template_options=off) == "<|turn|>hello<|turn|><think></think>"


def test_the_users_template_replaces_a_go_template_that_cannot_run(create):
    create(template='{{ template "turn" . }}')
    engine = Engine("owl", None)
    assert engine.generate("hello", max_tokens=1).token_ids
    with pytest.raises(ModelError, match=r"{{template}} is not supported.*--chat-template"):
        engine.encode(HELLO)
    for source in ("Q: {{ messages[0].content }}", "Q: {{ .Prompt }}"):
        assert Engine("owl", None, chat_template=source).encode(HELLO) == engine.encode("Q: hello")


CHATML = (
    "{{ '<function=' if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '<think>\\n' if enable_thinking }}"
)


def test_the_files_template_stands_in_for_a_renderer_that_it_matches(create, with_jinja):
    create(model=with_jinja(CHATML), template="{{ .Prompt }}", config={"renderer": "qwen3.5"})
    assert prompt_of() == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert prompt_of(template_options={"enable_thinking": False}).endswith("assistant\n")


@pytest.mark.parametrize(
    "jinja",
    [None, "Be an owl." + CHATML, CHATML.replace("<function=", "<tool_call>")],
    ids=["no template", "other turns", "other calls"],
)
def test_a_built_in_template_stands_in_if_the_files_does_not(create, with_jinja, jinja):
    create(model=with_jinja(jinja), config={"renderer": "qwen3.5"})
    off = prompt_of(template_options={"enable_thinking": False})
    assert off == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("renderer", "jinja", "reason"),
    [
        ("cogito", CHATML, "does not have"),
        ("qwen3.8", None, "has no template"),
        ("glimmer", CHATML, "gives another prompt"),
    ],
    ids=["unknown", "no template", "other turns"],
)
def test_any_other_renderer_refuses_chat_by_name(create, with_jinja, renderer, jinja, reason):
    create(model=with_jinja(jinja), template="{{ .Prompt }}", config={"renderer": renderer})
    engine = Engine("owl", None)
    assert engine.info.has_chat_template
    assert not engine.model_info.can_call_tools
    with pytest.raises(ModelError, match=f"renderer '{renderer}', .*{reason}.*--chat-template"):
        engine.encode(HELLO)


@pytest.mark.parametrize(
    ("tag", "size", "ending"),
    [("e4b", "31B", ""), ("latest", "8.0B", ""), ("26b", "", "<|channel>thought\n<channel|>")],
)
def test_gemma_4_needs_no_template_in_its_file(create, with_jinja, tag, size, ending):
    config = {"renderer": "gemma4", "parser": "gemma4", "model_type": size}
    create(f"registry.ollama.ai/library/owl/{tag}", model=with_jinja(None), config=config)
    turn = "<|turn>user\nhello<turn|>\n<|turn>model\n"
    assert prompt_of(name=f"owl:{tag}") == "<s><|turn>system\n<|think|>\n<turn|>\n" + turn
    assert prompt_of(name=f"owl:{tag}", template_options={"enable_thinking": False}) == "<s>" + turn + ending


def test_gemma_4_with_tools(create, with_jinja):
    """The expected text is from Ollama's renderer."""
    create(model=with_jinja(None), config={"renderer": "gemma4"})
    parameters = {
        "type": "object",
        "required": ["a"],
        "properties": {"a": {"type": "array", "items": {"type": "string"}}},
    }
    tools = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": parameters}}]
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": ["x"]}}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "name": "f", "content": "R"}]
    assert prompt_of(messages, tools=tools).replace('<|"|>', "'") == (
        "<s><|turn>system\n<|tool>declaration:f{description:'F',parameters:{properties:{a:{items:{type:'STRING'},"
        "type:'ARRAY'}},required:['a'],type:'OBJECT'}}<tool|><turn|>\n<|turn>user\nhello<turn|>\n<|turn>model\n"
        "<|tool_call>call:f{a:['x']}<tool_call|><|tool_response>response:f{value:'R'}<tool_response|>"
    )


def test_ollamas_routes_use_the_stored_template(create):
    template = "{{ if .Suffix }}<{{ .Prompt }}|{{ .Suffix }}>{{ else }}{{ .System }}: {{ .Prompt }}?{{ end }}"
    create(template=template, system="Owl", params={"temperature": 0, "num_predict": 8})
    with serving_engine(Engine("owl", None)) as server:

        def answer(prompt, **fields):
            reply = server.ollama.generate("owl", prompt, **fields)
            return reply.prompt_eval_count, reply.response

        assert answer("hello") == answer("Owl: hello?", raw=True)
        assert answer("hello", system="Wise cat") == answer("Wise cat: hello?", raw=True)
        assert answer("hello", suffix="end") == answer("<hello|end>", raw=True)
        own = "{{ .Prompt }}, says {{ .System }}"
        assert answer("hello", template=own) == answer("hello, says Owl", raw=True)
        assert answer("hello", template=own, system="Cat") == answer("hello, says Cat", raw=True)
        assert answer("hello", template="{{ .Suffix }}/{{ .Prompt }}", suffix="end") == answer("end/hello", raw=True)
        shown = server.http.post("/api/show", json={"model": "owl"}).json()
    assert (shown["template"], shown["system"], "insert" in shown["capabilities"]) == (template, "Owl", True)


@pytest.mark.parametrize(
    ("template", "is_chat_model"),
    [
        ("{{ .Prompt }}", False),
        ("{{- if .Suffix }}<PRE> {{ .Prompt }} <SUF>{{ .Suffix }} <MID>\n{{- else }}{{ .Prompt }}\n{{- end }}", False),
        (go_templates.EXCHANGE, True),
    ],
    ids=["plain", "infill", "turns"],
)
def test_a_template_without_turns_gets_a_base_draft(create, with_jinja, template, is_chat_model):
    create(model=with_jinja(None), template=template)
    shape = SimpleNamespace(model_type="llama", active_parameters=1e9)
    assert known_drafts(open_checkpoint("owl"), shape) == [GENERAL.chat if is_chat_model else GENERAL.base]


@pytest.mark.parametrize(
    ("changes", "layers", "message"),
    [
        ({"tensors": {"blk.1.ffn_up.weight": None}}, {}, "lacks the tensor"),
        ({"tensors": {"blk.0.attn_norm.weight": [1.0, 2.0]}}, {}, "has the shape"),
        ({}, {"params": {"typical_p": 0.7}}, "typical_p"),
    ],
    ids=["missing", "misshapen", "sampler"],
)
def test_the_list_gives_the_error_that_loading_does(create, tiny, tmp_path, changes, layers, message):
    create(model=write_gguf(tiny, tmp_path / "own.gguf", **changes).read_bytes(), **layers)
    with pytest.raises(ModelError, match=message) as raised:
        Engine("owl", None)
    listed = [(each.runs_as, each.note) for each in forecheck.local_models() if each.store == "ollama"]
    assert listed == [(None, str(raised.value))]


def test_the_stored_draft_is_the_first_choice(create, sibling, tmp_path):
    draft = write_gguf(sibling, tmp_path / "draft.gguf").read_bytes()
    create(draft=draft)
    assert Engine("owl").info.draft.endswith(hashlib.sha256(draft).hexdigest())
    assert Engine("owl", None).info.draft is None


def test_every_adapter_of_a_manifest_applies(create, tmp_path):
    base, adapter = CONVERTED / "mixtral.gguf", CONVERTED / "lora" / "mixtral.gguf"
    # The second blob differs from the first by padding alone.
    create(model=base.read_bytes(), adapter=adapter.read_bytes(), **{"second.adapter": adapter.read_bytes() + b" "})
    stored, options = Engine("owl", None), {"temperature": 0, "max_tokens": 1, "logprobs": 0}
    assert list(stored.info.lora.values()) == [1, 1]
    found, once, twice = (
        engine.generate("hello", **options).logprobs[0].logprob
        for engine in (stored, Engine(base, None, lora=adapter), Engine(base, None, lora={adapter: 2}))
    )
    assert found == pytest.approx(twice, abs=1e-3) != once


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"adapter": b"GGUF"}, "is no GGUF file|truncated"),
        ({"params": b'{"top_k": '}, "params cannot be read"),
        ({"params": {"top_p": 7}}, "parameters of owl:latest: top_p"),
        ({"params": {"top_k": "many"}}, "parameters of owl:latest: top_k"),
        ({"params": {"typical_p": 0.7}}, "owl:latest sets typical_p to 0.7"),
        ({"params": {"stop": 3}}, "parameters of owl:latest: stop"),
        ({"messages": ["hi"]}, "has no role"),
        ({"config": b"[1]"}, "config cannot be read"),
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
    with pytest.raises(ModelError, match=f"no folder, file or local model '{name}'.* This machine has owl:1b"):
        Engine(name)
