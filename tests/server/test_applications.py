"""Applications' requests under their default settings: those that find the model, a question, and a round of tools.

Each has the fields that the application's source, or that of the library which it uses, writes.
"""

import json
import re

import pytest

from support.apis import HELLO, answer_to
from support.scripts import ToyModel, toy_engine
from support.servers import serving_engine

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
MODELS, TAGS, SHOW = ("/v1/models", None), ("/api/tags", None), ("/api/show", {"model": "tiny"})
SYSTEM = {"role": "system", "content": "Be brief."}
CACHED = {"cache_control": {"type": "ephemeral"}}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}

SCHEMA = {"type": "object", "properties": {"room": {"type": "string"}}, "required": ["room"]}
# A tool's schema as Zod writes it, for the applications in JavaScript.
ZOD = SCHEMA | {"additionalProperties": False, "$schema": "http://json-schema.org/draft-07/schema#"}
ARGUMENTS = {"room": "hall"}


def function(schema=SCHEMA, **more):
    return {"name": "light", "description": "Turns a light on.", "parameters": schema, **more}


def tools(schema=SCHEMA, **more):
    return [{"type": "function", "function": function(schema, **more)}]


def openai_round(content=None, **more):
    call = {"id": "c1", "type": "function", "function": {"name": "light", "arguments": json.dumps(ARGUMENTS)}}
    answer = {"role": "assistant", "content": content, "tool_calls": [call], **more}
    return [SYSTEM, *HELLO, answer, {"role": "tool", "tool_call_id": "c1", "content": "On."}]


def ollama_round(call=None, **result):
    made = {"function": {"name": "light", "arguments": ARGUMENTS}, **(call or {})}
    answer = {"role": "assistant", "content": "", "tool_calls": [made]}
    return [SYSTEM, *HELLO, answer, {"role": "tool", "content": "On.", **result}]


def responses_round(schema=SCHEMA, **more):
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hello"}]},
        {"type": "function_call", "call_id": "c1", "name": "light", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": "c1", "output": "On."},
    ]
    return {"input": items, "tools": [{"type": "function", **function(schema, **more)}]}


def anthropic_round(schema=SCHEMA):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "hello"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "light", "input": ARGUMENTS}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "On.", **CACHED}]},
    ]
    return {
        "system": [{"type": "text", "text": "Be brief.", **CACHED}],
        "messages": messages,
        "tools": [{"name": "light", "description": "Turns a light on.", "input_schema": schema}],
        "max_tokens": 4096,
    }


def only(fields, names):
    return {name: fields[name] for name in names.split()}


RAW = "<|turn|>user\nhello<|end|><|turn|>assistant\n"
# SillyTavern sends each setting under the names of all the servers that it knows.
TAVERN = {
    **dict.fromkeys(["max_new_tokens", "max_tokens", "n_predict", "num_predict"], 350),
    **dict.fromkeys(["repetition_penalty", "rep_pen", "repeat_penalty"], 1.1),
    **dict.fromkeys(["truncation_length", "num_ctx"], 8192),
    **dict.fromkeys(["stop", "stopping_strings"], ("\nUser:",)),
    **dict.fromkeys(["add_bos_token", "skip_special_tokens", "include_reasoning"], True),
    **dict.fromkeys(["ban_eos_token", "ignore_eos"], False),
    **dict.fromkeys(["custom_token_bans", "negative_prompt"], ""),
    **dict.fromkeys(["temperature", "typical_p", "typical", "tfs", "smoothing_curve", "guidance_scale"], 1),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "top_k", "top_a", "skew", "min_tokens", "min_keep"], 0),
    **dict.fromkeys(["smoothing_factor", "dry_multiplier", "dry_penalty_last_n", "max_tokens_second"], 0),
    **dict.fromkeys(["mirostat", "mirostat_mode", "xtc_probability", "nsigma", "top_n_sigma"], 0),
    **dict.fromkeys(["rep_pen_range", "repetition_penalty_range", "repeat_last_n"], 0),
    **{"prompt": RAW, "top_p": 0.95, "min_p": 0.01, "banned_strings": [], "rep_pen_slope": 1, "xtc_threshold": 0.1},
    **{"dry_allowed_length": 2, "dry_base": 1.75, "dry_sequence_breakers": ["\n", ":"], "api_server": "http://a"},
    **{"mirostat_tau": 5, "mirostat_eta": 0.1, "adaptive_target": -0.01, "adaptive_decay": 0.9},
}
TAVERN_LLAMA = TAVERN | {"api_type": "llamacpp", "n": 1, "logit_bias": [], "grammar": "", "cache_prompt": True}
TAVERN_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
TAVERN_OOBA = TAVERN | {
    **dict.fromkeys(["min_length", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "penalty_alpha"], 0),
    **dict.fromkeys(["num_beams", "length_penalty", "encoder_repetition_penalty"], 1),
    **{"early_stopping": False, "temperature_last": True, "do_sample": True, "sampler_priority": ["temperature"]},
}
TAVERN_SHARED = "stop temperature top_p frequency_penalty presence_penalty"
TAVERN_VLLM = f"{TAVERN_SHARED} prompt max_tokens top_k min_p repetition_penalty ignore_eos min_tokens"
TAVERN_OLLAMA = f"{TAVERN_SHARED} num_predict num_ctx repeat_penalty repeat_last_n top_k typical_p min_p"
CONTINUE_OLLAMA = {"options": {"num_predict": 4096, "num_ctx": 2048, "stop": ["```"]}, "keep_alive": 1800}
ZED_BARE_TOOL = {"type": "function", "function": {"name": "now", "description": None, "parameters": None}}
ZED_OLLAMA = {"keep_alive": -1, "think": None, "options": {"num_ctx": 2048, "num_predict": None, "stop": None}}
# What Home Assistant makes of an intent's slots.
SLOTS = {
    "type": "object",
    "properties": {
        "domain": {"type": "array", "items": {"type": "string"}},
        "brightness": {"type": "integer", "minimum": 0, "maximum": 100},
        "room": {"type": "string", "nullable": True},
    },
    "required": [],
}
# What n8n sends once its user has added the options, and left their values alone.
N8N_OPTIONS = {"temperature": 0.7, "top_k": -1, "top_p": 1, "num_predict": -1, "repeat_penalty": 1, "num_gpu": -1}
N8N_OPTIONS |= {"low_vram": False, "penalize_newline": True, "use_mmap": True, "vocab_only": False, "num_thread": 0}

# Each application's requests: first those that only describe the model, then those that get an answer.
APPLICATIONS = {
    "Open WebUI": (
        [MODELS, TAGS, SHOW, ("/api/version", None), ("/api/ps", None)],
        [
            (CHAT, {"messages": openai_round(""), "tools": tools(), "stream": True}),
            (CHAT, {"messages": HELLO, "max_completion_tokens": 1000, "stream": False}),
            (RESPONSES, responses_round(strict=False) | {"instructions": "Be brief.", "stream": True}),
            ("/api/chat", {"messages": ollama_round({"index": 0, "id": None}, tool_call_id="c1"), "tools": tools()}),
            ("/api/chat", {"messages": HELLO, "stream": False, "num_predict": 1000, "system": "A", "options": {}}),
        ],
    ),
    "SillyTavern": (
        [MODELS, TAGS, ("/props?model=tiny", None), ("/tokenize", {"model": "tiny", "content": "hello"})],
        [
            (
                "/completion",
                TAVERN_LLAMA | {"samplers": ["top_k", "tfs_z", "typical_p", "top_p", "min_p", "temperature"]},
            ),
            ("/completion", TAVERN_LLAMA | {"samplers": [*TAVERN_SAMPLERS, "adaptive_p"], "stream": True}),
            ("/completion", TAVERN_LLAMA | {"logprobs": 10, "n_probs": 10, "stream": True}),
            ("/v1/completions", TAVERN_OOBA),
            ("/v1/completions", only(TAVERN, TAVERN_VLLM) | {"n": 1, "spaces_between_special_tokens": True}),
            ("/api/generate", {"prompt": RAW, "raw": True, "keep_alive": -1, "options": only(TAVERN, TAVERN_OLLAMA)}),
            (CHAT, only(TAVERN, f"{TAVERN_SHARED} max_tokens") | {"messages": [SYSTEM, SYSTEM, *HELLO, SYSTEM]}),
            (MESSAGES, only(TAVERN, "max_tokens temperature top_p top_k") | {"messages": HELLO, "stop_sequences": []}),
        ],
    ),
    "Continue": (
        [MODELS, TAGS, ("/api/show", {"name": "tiny"})],
        [
            (CHAT, {"messages": openai_round(" "), "tools": tools(), "max_tokens": 4096, **USAGE}),
            ("/v1/completions", {"prompt": RAW, "max_tokens": 4096, "temperature": 0.01, "stream": True}),
            ("/completion", {"prompt": RAW, "n_predict": 4096, "stop": ["```"], "stream": True}),
            ("/api/chat", {"messages": ollama_round(), **CONTINUE_OLLAMA}),
            ("/api/generate", {"prompt": RAW, "raw": True, **CONTINUE_OLLAMA}),
            (MESSAGES, anthropic_round() | {"stream": True, "thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ],
    ),
    "Zed": (
        [MODELS, TAGS, SHOW, ("/props", None)],
        [
            (CHAT, {"messages": openai_round(reasoning_content="Hm."), "tools": [*tools(), ZED_BARE_TOOL], **USAGE}),
            (CHAT, {"messages": HELLO, "stop": [], "temperature": 1.0, "max_completion_tokens": 4096, **USAGE}),
            (RESPONSES, responses_round() | {"instructions": "Be brief.", "max_output_tokens": 4096, "stream": True}),
            (MESSAGES, anthropic_round() | {"speed": "fast", "temperature": 1.0, "stream": True}),
            (
                "/api/chat",
                {"messages": ollama_round(tool_name="light"), "tools": [*tools(), ZED_BARE_TOOL], **ZED_OLLAMA},
            ),
        ],
    ),
    "Cline": (
        [MODELS, TAGS],
        [
            (CHAT, {"messages": openai_round(""), "tools": tools(ZOD), "tool_choice": "auto", **USAGE}),
            (CHAT, {"messages": HELLO, "reasoning": {"enabled": True}, "thinking": {"type": "adaptive"}, **USAGE}),
            (
                "/api/chat",
                {"messages": ollama_round({"id": "c1", "type": "function"}, tool_call_id="c1", tool_name="light")}
                | {"tools": tools(ZOD), "tool_choice": "auto", "max_output_tokens": 8192, "temperature": 0}
                | {"options": {"num_ctx": 32768}, "stream": True},
            ),
            (MESSAGES, anthropic_round(ZOD) | {"tool_choice": {"type": "auto"}, "stream": True, **CACHED}),
        ],
    ),
    "Home Assistant": (
        [MODELS, TAGS],
        [
            (
                "/api/chat",
                {"messages": ollama_round(), "tools": tools(SLOTS), "keep_alive": "-1s", "options": {"num_ctx": 8192}},
            ),
            (CHAT, {"messages": openai_round(), "tools": tools(SLOTS), "max_tokens": 3000, "top_p": 1.0, "user": "01"}),
        ],
    ),
    "n8n": (
        [MODELS, TAGS],
        [
            (CHAT, {"messages": openai_round([]), "tools": tools(ZOD, strict=False), "stream": False}),
            (RESPONSES, responses_round(ZOD, strict=None) | {"text": {}, "stream": False}),
            (
                "/api/chat",
                {"messages": ollama_round({"id": "c1", "type": "function"}), "tools": tools(ZOD), "options": {}},
            ),
            ("/api/chat", {"messages": HELLO, "think": True, "keep_alive": "5m", "options": N8N_OPTIONS}),
            (MESSAGES, anthropic_round(ZOD) | {"thinking": {"type": "disabled"}, "stream": False}),
        ],
    ),
    "LiteLLM": (
        [MODELS, TAGS, ("/api/show", {"name": "tiny"})],
        [
            (CHAT, {"messages": openai_round(function_call=None, provider_specific_fields={}), "tools": tools()}),
            (RESPONSES, responses_round()),
            (MESSAGES, anthropic_round()),
            ("/api/chat", {"messages": [HELLO[0] | {"images": []}], "options": {}, "stream": False}),
            ("/api/generate", {"prompt": "### User:\nhello\n\n", "images": [], "options": {}, "stream": False}),
        ],
    ),
    "Claude Code": (
        [("/v1/messages/count_tokens?beta=true", anthropic_round(ZOD))],
        [
            (
                f"{MESSAGES}?beta=true",
                anthropic_round(ZOD)
                | {"thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"}}
                | {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
                | {"metadata": {"user_id": "a"}, "max_tokens": 128000, "stream": True},
            ),
        ],
    ),
    "Codex": (
        [MODELS],
        [
            (
                RESPONSES,
                responses_round(strict=False)
                | {"instructions": "Be brief.", "tool_choice": "auto", "parallel_tool_calls": False, "reasoning": None}
                | {"store": False, "stream": True, "include": [], "prompt_cache_key": "a", "client_metadata": {}},
            ),
        ],
    ),
}


@pytest.mark.parametrize("name", APPLICATIONS)
def test_an_applications_default_requests(server_saying, name):
    server, (descriptions, questions) = server_saying("So."), APPLICATIONS[name]
    for path, body in descriptions:
        reply = server.http.request("POST" if body else "GET", path, json=body)
        assert reply.status_code == 200, (path, reply.text)
    for path, body in questions:
        assert answer_to(server, path, {"model": "tiny", **body}).text == "So.", (path, body)


def test_what_zed_and_continue_learn_of_a_model(server):
    caps = server.http.get("/props").json()["chat_template_caps"]
    assert (caps["supports_tools"], caps["supports_tool_calls"], caps["supports_preserve_reasoning"]) == (
        True,
        True,
        False,
    )
    assert server.http.get("/v1/models").json()["data"][0]["meta"]["n_ctx"] == 512
    shown = server.ollama.show("any")
    assert re.search(r"^num_ctx +512$", shown.parameters, re.MULTILINE) and ".Suffix" not in shown.template


def test_no_client_is_told_of_tools_whose_format_cannot_be_parsed(tiny):
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson | reverse if m.tool_calls }}{% endfor %}"
    with serving_engine(toy_engine([tiny], ToyModel(None), chat_template=template)) as server:
        assert server.http.post(CHAT, json={"messages": HELLO, "tools": tools()}).json()["error"]["param"] == "tools"
        assert not server.http.get("/props").json()["chat_template_caps"]["supports_tools"]
        assert "tools" not in server.ollama.show("any").capabilities
