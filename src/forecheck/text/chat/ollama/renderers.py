"""Finds a Jinja template for a model whose prompt Ollama builds in code, with a "renderer".

Most renderers imitate the publisher's Jinja template, which is used if the GGUF file holds it and it passes a trial.
Ollama's converter often leaves the template out, so most renderers have a built-in template too.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import resources
from typing import Any, NamedTuple, NoReturn

from forecheck.checkpoints.ollama import ChatSettings
from forecheck.errors import ModelError
from forecheck.text.chat import probes
from forecheck.text.chat.jinja_template import JinjaTemplate
from forecheck.text.chat.template import ChatTemplate


class _Renderer(NamedTuple):
    """What a renderer writes, which a template must write too."""

    prompt: str  # for a question, an answer and a second question, without the start token
    call_mark: str  # a part of its notation for tools
    defaults: Mapping[
        str, Any
    ]  # the template variables that give Ollama's default for `think`, or choose a built-in style
    built_in: str | None = None  # the file of its built-in template
    has_preamble: bool = False  # whether a system message with the date comes before `prompt`


def _chatml(before_answer: str = "", opening: str = "") -> str:
    question = "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return question + before_answer + "{answer}<|im_end|>\n" + question + opening


_THINKS = {"enable_thinking": True}
_XML = "xml_calls.jinja"
_NEMOTRON = "<|im_start|>system\n<|im_end|>\n" + _chatml("<think></think>", "<think>\n")
_GLIMMER_TURN = "<|start|>user<|message|>{question}<|eot|><|start|>assistant"
_RENDERERS = {
    "glimmer": _Renderer(
        f"<|eot|>{_GLIMMER_TURN} to=user<|message|>{{answer}}<|eot|>{_GLIMMER_TURN}",
        "<atem:invoke",
        {},
        has_preamble=True,
    ),
    "glm-4.7": _Renderer(
        "[gMASK]<sop><|user|>{question}<|assistant|></think>{answer}<|user|>{question}<|assistant|><think>",
        "<arg_key>",
        _THINKS,
        "glm.jinja",
    ),
    "lfm2": _Renderer(_chatml(), "List of tools: ", {}, "lfm2.jinja"),
    "lfm2-thinking": _Renderer(_chatml(), "List of tools: ", _THINKS | {"thinks": True}, "lfm2.jinja"),
    "nemotron-3-nano": _Renderer(_NEMOTRON, "<function=", _THINKS | {"style": "nemotron-3"}, _XML),
    "nemotron-3.5-nano": _Renderer(_NEMOTRON, "<function=", _THINKS | {"style": "nemotron-3.5"}, _XML),
    "qwen3-coder": _Renderer(_chatml(), "<function=", {"style": "qwen3-coder"}, _XML),
    "qwen3.5": _Renderer(_chatml(opening="<think>\n"), "<function=", _THINKS | {"style": "qwen3.5"}, _XML),
    "qwen3.8": _Renderer(
        _chatml("<think>\n\n</think>\n\n", "<think>\n"), "<function=", _THINKS | {"reasoning_effort": "medium"}
    ),
}


def renderer_template(settings: ChatSettings, file_source: str | None, named_tokens: Mapping[str, str]) -> ChatTemplate:
    """`file_source` is the GGUF file's Jinja template. If nothing fits, the result refuses every conversation."""
    if settings.renderer in ("gemma4-small", "gemma4-large"):  # Ollama's own files of Gemma 4 have no template.
        is_large, thinks = settings.renderer == "gemma4-large", settings.parser == "gemma4"
        return _built_in("gemma4.jinja", named_tokens, {"closes_empty_thought": is_large, "enable_thinking": thinks})
    if not (renderer := _RENDERERS.get(settings.renderer)):
        return _MissingRenderer(settings.renderer, "which Forecheck does not have")
    if file_source:
        template = JinjaTemplate(file_source, named_tokens, renderer.defaults)
        with suppress(ModelError):
            if _writes_like(template, renderer, named_tokens.get("bos_token", "")):
                return template
    if renderer.built_in:
        return _built_in(renderer.built_in, named_tokens, renderer.defaults)
    lack = "file's template gives another prompt" if file_source else "file has no template to stand in for it"
    return _MissingRenderer(settings.renderer, f"and the GGUF {lack}")


def _built_in(file: str, named_tokens: Mapping[str, str], defaults: Mapping[str, Any]) -> JinjaTemplate:
    return JinjaTemplate(resources.files(__package__).joinpath(file).read_text("utf-8"), named_tokens, defaults)


def _writes_like(template: ChatTemplate, renderer: _Renderer, start_token: str) -> bool:
    plain = probes.try_render(
        template, [probes.USER_TURN, probes.assistant_turn(content=probes.TEXT), probes.USER_TURN]
    )
    expected = renderer.prompt.format(question=probes.QUESTION, answer=probes.TEXT)
    with_tools = probes.try_render(template, [probes.USER_TURN], probes.TOOLS)
    is_same = plain.endswith(expected) if renderer.has_preamble else plain in (expected, start_token + expected)
    return is_same and renderer.call_mark in with_tools


class _MissingRenderer(ChatTemplate):
    """Refuses chats. With no template at all, a question would be completed as plain text."""

    source = ""

    def __init__(self, name: str, reason: str) -> None:
        self._message = (
            f"Ollama builds this model's prompt with its renderer {name!r:.60}, {reason}. "
            "Supply the model's template with --chat-template, or chat_template in Python."
        )

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[object],
        options: Mapping[str, Any],
        add_generation_prompt: bool = True,
    ) -> NoReturn:
        raise ModelError(self._message)
