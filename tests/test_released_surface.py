"""What the docs promise to programs. An entry may change or go only with an upgrade step in CHANGELOG.md."""

import asyncio
import inspect
import json
import re

import pytest

import forecheck
from forecheck import Engine
from support import commands
from support.servers import serving
from support.structures import TOOLS

NAMES = """Chunk ContextLengthError Drafter Engine EngineInfo EngineStatus ForecheckError ModelError OptionError Options
    PromptError Result Stats TokenLogprob ToolCall ToolCallPart"""
OPTIONS = {
    **{"max_tokens": 4, "stop": ["zzz"], "ignore_eos": True, "temperature": 0.8, "top_k": 9, "top_p": 0.9},
    **{"min_p": 0.01, "seed": 1, "logit_bias": {7: 1.0}, "repetition_penalty": 1.1, "frequency_penalty": 0.1},
    **{"presence_penalty": 0.1, "logprobs": 1, "prompt_logprobs": 1, "speculation": 2, "accept": "threshold"},
    **{"threshold": 0.5, "prediction": "a", "drafter": None, "json_schema": {}, "template_options": {"a": 1}},
    **{"tools": TOOLS[1:2], "tool_choice": "none", "parallel_tool_calls": False, "cache_salt": "a"},
}
FIELDS = {
    "result": "text reasoning tool_calls token_ids finish_reason logprobs prompt_logprobs stats",
    "chunk": "text reasoning tool_calls token_id logprob origin discarded prompt_logprobs finish_reason stats",
    "stats": """prompt_tokens cached_tokens generated_tokens target_passes drafted accepted drafted_by accepted_by
        queue_seconds prefill_seconds decode_seconds draft_seconds lossy""",
    "logprob": "token_id logprob top",
    "call": "name arguments",
    "part": "index name arguments",
    "info": """model weights backend backend_note device kernel_path threads context vocab_size has_chat_template
        draft draft_weights draft_note""",
    "status": "running waiting passes preemptions cache_bytes cache_budget_bytes cached_texts",
}
_MODEL = "-m --model --draft --weights --backend --device --threads --context --help"
_MODEL += " --chat-template --kv-cache-dtype --shared-lookup --no-shared-lookup"
_ANSWER = """--max-tokens --stop --ignore-eos --temperature --top-k --top-p --min-p --seed --repetition-penalty
    --frequency-penalty --presence-penalty --logit-bias --speculation --accept --threshold --prediction --json-schema
    --template-option --show-speculation --show-discarded --system"""
FLAGS = {
    "generate": f"""{_MODEL} {_ANSWER} --prompt-file --raw --logprobs --json --tools --tool-choice
        --parallel-tool-calls --no-parallel-tool-calls""",
    "chat": f"{_MODEL} {_ANSWER}",
    "serve": f"""{_MODEL} --host --port --api-key --allow-unauthenticated --allowed-host --cors-origin --name
        --max-queue --cache-gb --prompt-cache --log""",
    "bench": f"{_MODEL} --prompts --max-tokens --chain --json --plot",
    "verify": f"{_MODEL} --prompts --max-tokens --samples --seed --accept --threshold --json",
}
METRICS = {
    "requests_total": "route status",
    "answers_total": "ending",
    "request_seconds_bucket": "route le",
    **dict.fromkeys([f"{name}_seconds_bucket" for name in ("first_token", "queue", "prefill", "token")], "le"),
    **dict.fromkeys(["drafted_tokens_total", "accepted_tokens_total"], "model source position"),
    **dict.fromkeys(["prompt_tokens_total", "cached_tokens_total", "generated_tokens_total"], "model"),
    **dict.fromkeys(["passes_total", "preemptions_total", "running", "waiting", "queue_length", "queue_capacity"], ""),
    **dict.fromkeys(["cache_bytes", "cache_budget_bytes", "cached_texts"], ""),
}
CHAT = [{"role": "user", "content": "hello"}]
EXTRAS = {"speculation": 2, "accept": "threshold", "threshold": 0.5, "top_k": 9, "min_p": 0.01, "ignore_eos": True}
EXTRAS |= {"repetition_penalty": 1.1, "seed": 1, "prediction": {"type": "content", "content": "a"}, "model": "any"}
EXTRAS |= {"cache_salt": "a"}
SHARED_REPLY = """id object model lossy timings.cache_n timings.prompt_n timings.prompt_ms timings.predicted_n
    timings.predicted_per_second timings.draft_n timings.draft_n_accepted usage.total_tokens"""
CHOICES_REPLY = f"""{SHARED_REPLY} created choices.0.index choices.1.finish_reason usage.prompt_tokens
    usage.completion_tokens usage.prompt_tokens_details.cached_tokens
    usage.completion_tokens_details.accepted_prediction_tokens
    usage.completion_tokens_details.rejected_prediction_tokens"""
POSTS = {
    "/v1/chat/completions": (
        {"messages": CHAT, "n": 2, "n_predict": 4, "logprobs": True, "top_logprobs": 1, "show_speculation": True}
        | {"template_options": {"a": 1}, "chat_template_kwargs": {"b": 1}, "reasoning_effort": "none"},
        f"""{CHOICES_REPLY} choices.0.message.role choices.0.message.content choices.0.speculation.0.text
        choices.0.speculation.0.origin choices.0.speculation.0.discarded choices.0.logprobs.content.0.token
        choices.0.logprobs.content.0.bytes choices.0.logprobs.content.0.top_logprobs.0.logprob""",
    ),
    "/v1/completions": (
        {"prompt": "hello", "n": 2, "echo": True, "logprobs": 1, "logit_bias": [[7, False]]},
        f"""{CHOICES_REPLY} choices.0.text choices.0.logprobs.tokens choices.0.logprobs.token_logprobs
        choices.0.logprobs.top_logprobs choices.0.logprobs.text_offset""",
    ),
    "/v1/responses": (
        {"input": "hello", "max_output_tokens": 4, "reasoning": {"effort": "none"}},
        f"{SHARED_REPLY} status output.0.type output.0.content.0.text usage.input_tokens usage.output_tokens",
    ),
}


def lacking(reply, paths):
    def has(value, step=None, *rest):
        key = int(step) if step and step.isdigit() else step
        return step is None or (
            key in (range(len(value)) if isinstance(value, list) else value) and has(value[key], *rest)
        )

    return [path for path in paths.split() if not has(reply, *path.split("."))]


def test_names_and_errors():
    assert set(NAMES.split()) <= set(forecheck.__all__)
    for error in (forecheck.ModelError, forecheck.OptionError, forecheck.PromptError):
        assert issubclass(error, forecheck.ForecheckError)
    assert issubclass(forecheck.ContextLengthError, forecheck.PromptError)
    assert OPTIONS.keys() <= forecheck.Options.__optional_keys__


def test_the_engines_arguments():
    parameters = inspect.signature(Engine).parameters
    defaults = {"draft": "auto", "backend": "auto"} | dict.fromkeys(
        ["weights", "device", "threads", "context", "cache_gb"]
    )
    assert list(parameters)[:2] == ["model", "draft"]
    assert {name: parameters[name].default for name in defaults} == defaults


def test_methods_options_and_results(engine):
    async def read():
        return [chunk async for chunk in engine.astream(prompt=CHAT, **OPTIONS)]

    result, (again,) = engine.generate(prompt=CHAT, **OPTIONS), engine.generate_batch(prompts=[CHAT], **OPTIONS)
    calling = {"tools": TOOLS[1:2], "tool_choice": "required", "parallel_tool_calls": False}
    chunks = list(engine.stream(prompt="hello", **calling))
    found = {"result": result, "chunk": asyncio.run(read())[0], "stats": again.stats, "logprob": result.logprobs[0]}
    found |= {"call": forecheck.Result.from_chunks(chunks).tool_calls[0], "info": engine.info, "status": engine.status}
    found["part"] = next(part for chunk in chunks for part in chunk.tool_calls)
    assert [(kind, name) for kind in FIELDS for name in FIELDS[kind].split() if not hasattr(found[kind], name)] == []
    ids = engine.encode(prompt="hello")
    assert (engine.decode(ids), engine.token_bytes(ids[0]), engine.clear_cache()) == ("hello", b"hello", None)
    with pytest.raises(forecheck.ContextLengthError) as caught:
        engine.generate([7] * 600)
    assert (caught.value.prompt_tokens, caught.value.context) == (600, 512)


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    shown = commands.forecheck(command, "--help", COLUMNS="300", TERM="dumb")[0]
    assert set(FLAGS[command].split()) - set(re.findall(r"-[-\w]+", shown)) == set()


def test_the_commands_json(tiny):
    output = commands.forecheck("generate", "hi", "-m", tiny, "--max-tokens", 2, "--logprobs", 1, "--json")[0]
    stats = " ".join(f"stats.{name}" for name in FIELDS["stats"].split())
    assert lacking(json.loads(output), f"text token_ids finish_reason logprobs {stats}") == []


def test_routes_replies_and_metrics(tiny):
    with serving("--model", tiny, "--draft", tiny, "--name", "m") as server:
        for route, (fields, paths) in POSTS.items():
            assert lacking(server.http.post(route, json=fields | EXTRAS).json(), paths) == []
        assert lacking(server.http.get("/v1/models").json(), "data.0.id data.0.max_model_len") == []
        assert lacking(server.http.get("/v1/models/m").json(), "id max_model_len") == []
        assert server.http.get("/health").json() == {"status": "ok"}
        assert "<html" in server.http.get("/").text
        refusal = server.http.post("/v1/completions", json={}).json()
        assert lacking(refusal, "error.message error.type error.param error.code") == []
        samples = re.findall(r"^forecheck_(\w+)(?:\{(.*)\})? ", server.http.get("/metrics").text, re.MULTILINE)
    labels = {name: set(re.findall(r'(\w+)="', text)) for name, text in samples}
    assert {name: labels.get(name) for name in METRICS} == {name: set(own.split()) for name, own in METRICS.items()}


def test_the_ray_applications_arguments():
    from forecheck.server.ray import app

    (arguments,) = (parameter.annotation for parameter in inspect.signature(app).parameters.values())
    names = "model cpus gpus replicas draft weights backend context cache_gb name max_queue cors_origins api_key"
    names += " chat_template kv_cache_dtype shared_lookup allow_unauthenticated allowed_hosts"
    assert set(names.split()) <= arguments.model_fields.keys()
