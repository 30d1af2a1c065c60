"""The built-in templates for Ollama's renderers, against prompts that Ollama's own code made."""

import json
from pathlib import Path

import pytest

from forecheck.checkpoints.ollama import ChatSettings
from forecheck.text.chat.detection import FormatDetection
from forecheck.text.chat.ollama.renderers import renderer_template

RECORDED = json.loads(Path(__file__).with_name("renderer_prompts.json").read_text("utf-8"))
CALL_OPENINGS = {"glm": "<tool_call>", "lfm": "<|tool_call_start|>[", "nem": "<tool_call>\n<function="}
CALL_OPENINGS["qwe"] = CALL_OPENINGS["nem"]


def built_in(renderer):
    return renderer_template(ChatSettings(renderer=renderer), None, {})


@pytest.mark.parametrize("renderer", RECORDED["prompts"])
def test_the_prompt_is_ollamas(renderer):
    """The first prompt has the tools and Ollama's default for thinking. The second has neither tools nor thinking."""
    messages, template = RECORDED["messages"], built_in(renderer)
    ours = [
        template.render(messages, RECORDED["tools"], {}),
        template.render(messages[1:4], [], {"enable_thinking": False}),
    ]
    assert ours == RECORDED["prompts"][renderer]


@pytest.mark.parametrize("renderer", RECORDED["prompts"])
def test_the_format_of_calls_is_detected(renderer):
    detection = FormatDetection(built_in(renderer), ["<|im_end|>", "<|user|>", "<|observation|>"], lambda tag: False)
    assert detection.writes_calls and detection.lists_tools
    assert detection.markup.calls.write([("f", {"a": 1})]).startswith(CALL_OPENINGS[renderer[:3]] + "f")
