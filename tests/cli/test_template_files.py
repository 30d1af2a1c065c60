"""--chat-template with the JSON files in which models keep their templates."""

import json

import pytest

from forecheck import Engine, ModelError
from forecheck.text.chat.jinja_template import JinjaTemplate
from support.commands import forecheck
from support.models import edited_copy

PLAIN = "\n{% for m in messages %}{{ m.content }}!{% endfor %}\n  \n"
WITH_TOOLS = "{% macro n(x) %}{{ x | length }}{% endmacro %}{{ n(tools) }} tools\n"
NAMED = [{"name": "tool_use", "template": WITH_TOOLS}, {"name": "default", "template": PLAIN}]
MESSAGES = [{"role": "user", "content": "a"}]


def rendered(source, tools=()):
    return JinjaTemplate(source, {}).render(MESSAGES, tools, {})


@pytest.mark.parametrize(
    "stored", [{"chat_template": PLAIN}, {"chat_template": NAMED}, NAMED, {"chat_template": {"mine": PLAIN}}, PLAIN]
)
def test_the_template_inside_is_used(stored):
    assert rendered(json.dumps(stored, indent=2)) == rendered(PLAIN) == "\na!  "


def test_a_request_with_tools_gets_the_template_for_tools():
    assert rendered(json.dumps({"chat_template": NAMED}), [{}]) == "1 tools"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"eos_token": {"content": "{{"}}', "chat_template.jinja"),
        (json.dumps([{"name": name, "template": PLAIN} for name in "ab"]), 'named a, b, and none is "default"'),
        (json.dumps({"chat_template": PLAIN})[:-1] + ",}", "trailing comma"),
    ],
    ids=range(3),
)
def test_json_without_a_usable_template_is_refused(tiny, text, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(tiny, None, chat_template=text)


def test_the_command_takes_a_tokenizer_config(tiny, engine):
    arguments = ["--chat-template", tiny / "tokenizer_config.json", "--json", "--max-tokens", 1]
    result = json.loads(forecheck("generate", "a", "-m", tiny, *arguments)[0])
    assert result["stats"]["prompt_tokens"] == len(engine.encode(MESSAGES))


def test_a_folders_chat_template_json_is_read_if_it_has_no_other_template(tiny, tmp_path, engine):
    folder = edited_copy(tiny, tmp_path / "bare", "tokenizer_config.json", chat_template=None)
    both = edited_copy(tiny, tmp_path / "both")
    for each in (folder, both):
        (each / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN}))
    assert Engine(folder, None).encode(MESSAGES) == engine.encode(rendered(PLAIN), add_special_tokens=False)
    assert Engine(both, None).encode(MESSAGES) == engine.encode(MESSAGES)
