"""Opens the chat templates that apply to a model."""

from typing import NamedTuple

from forecheck.models.checkpoint import Checkpoint
from forecheck.text.chat.jinja_template import JinjaTemplate
from forecheck.text.chat.ollama.choice import jinja_defaults, uses_go_template
from forecheck.text.chat.ollama.go_template import GoTemplate
from forecheck.text.chat.ollama.renderers import renderer_template
from forecheck.text.chat.template import ChatTemplate
from forecheck.text.chat.template_sources import is_go_source


class ModelTemplates(NamedTuple):
    default: ChatTemplate
    with_tools: ChatTemplate | None = None  # replaces `default` for requests with tools
    without_thinking: ChatTemplate | None = None  # replaces both for requests that turn thinking off


def model_templates(checkpoint: Checkpoint) -> ModelTemplates | None:
    source, tokens, ollama = checkpoint.chat_template, checkpoint.named_tokens, checkpoint.ollama_chat
    if ollama and ollama.renderer:
        return ModelTemplates(renderer_template(ollama, source, tokens))
    go = GoTemplate(ollama.go_template) if ollama and ollama.go_template is not None else None
    if ollama and go and uses_go_template(ollama, go, source):
        return ModelTemplates(go)
    if not source:
        return None
    if is_go_source(source):
        return ModelTemplates(GoTemplate(source))
    defaults = jinja_defaults(source) if ollama else {}
    with_tools = JinjaTemplate(checkpoint.tool_template, tokens, defaults) if checkpoint.tool_template else None
    # DeepSeek-R1's Jinja template wins by its tools, but only its Go template can turn thinking off.
    without_thinking = go if go and go.has_thinking_switch and "enable_thinking" not in source else None
    return ModelTemplates(JinjaTemplate(source, tokens, defaults), with_tools, without_thinking)
