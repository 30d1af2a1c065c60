"""What each route makes of a conversation, as the template sees it."""

import pytest

from forecheck import Engine
from support.models import edited_copy
from support.servers import serving_engine

SHOWING = "{% for m in messages %}({{ m.reasoning_content }}|{{ m.content }}){% endfor %}"
CHAT, RESPONSES = ("/v1/chat/completions", "messages"), ("/v1/responses", "input")
NOTE = "[Here the tool gave something other than text, which this model cannot read.]"
ASKED, TEXT = {"role": "user", "content": "Q"}, {"type": "text", "text": "A"}


@pytest.fixture(scope="module")
def prompt_of(roomy):
    engine = Engine(roomy, None, chat_template=SHOWING)
    with serving_engine(engine) as server:

        def ask(route, *messages):
            engine.clear_cache()
            body = {route[1]: [ASKED, *messages, ASKED], "max_tokens": 1, "stream": False}
            reply = server.http.post(route[0], json=body)
            assert reply.status_code == 200, reply.text
            (text,) = engine._models.target.idle
            return b"".join(map(engine.token_bytes, text.tokens)).decode(errors="replace")

        yield ask


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "T"},
        {"type": "reasoning_text", "text": "T"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "T"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "T"}]},
    ],
)
def test_a_thinking_part_is_reasoning(prompt_of, route, part):
    assert "(T|A)" in prompt_of(route, {"role": "assistant", "content": [part, TEXT]})


def test_so_is_a_thinking_field(prompt_of):
    assert "(T|A)" in prompt_of(CHAT, {"role": "assistant", "content": "A", "thinking": "T"})


def test_anthropics_text_blocks_are_paragraphs(prompt_of):
    assert "(|A\n\nA)" in prompt_of(("/v1/messages", "messages"), {"role": "assistant", "content": [TEXT, TEXT]})


def test_a_tools_image_becomes_a_note(prompt_of):
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    assert f"(|A{NOTE})" in prompt_of(CHAT, {"role": "tool", "content": [TEXT, picture]})
    assert f"(|A{NOTE})" in prompt_of(("/api/chat", "messages"), {"role": "tool", "content": "A", "images": ["AAAA"]})


@pytest.mark.parametrize("fields", [{"repeat_penalty": 1}, {"repeat_last_n": 0}])
def test_a_checkpoints_own_penalty_can_be_turned_off(tiny, tmp_path, fields):
    engine = Engine(edited_copy(tiny, tmp_path, "generation_config.json", repetition_penalty=9), None)
    options = {"temperature": 0, "max_tokens": 60}
    with serving_engine(engine) as server:
        reply = server.http.post("/v1/completions", json={"prompt": "hello", **options, **fields}).json()
        penalised, plain = (engine.generate("hello", **options, **own).text for own in ({}, {"repetition_penalty": 1}))
    assert reply["choices"][0]["text"] == plain != penalised
