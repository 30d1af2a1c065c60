"""Ollama's rule for choosing between a model's Go template and the Jinja template in its GGUF file."""

import os
import re
from contextlib import suppress

from forecheck.checkpoints.ollama import ChatSettings
from forecheck.errors import ModelError
from forecheck.text.chat.ollama.go_template import GoTemplate

_FALSE = ("0", "f", "F", "false", "False", "FALSE")
_SHOWS_RESULTS = re.compile(r"""tool_response|tool_results|ipython|(role['"]\]|message\.role) == ['"]tool['"]""")
_GO_SHOWS_RESULTS = ('eq .Role "tool"', "tool_response", "TOOL_RESULTS")


def uses_go_template(settings: ChatSettings, go: GoTemplate, jinja: str | None) -> bool:
    is_harmony = settings.family in ("gptoss", "gpt-oss") and "<|start|>" in go.source and "<|end|>" in go.source
    if not jinja or settings.parser or is_harmony:
        return True
    if forced := os.environ.get("OLLAMA_GO_TEMPLATE", "").strip("\"' "):
        return forced not in _FALSE
    with suppress(ModelError):
        return not _prefers_jinja(jinja, go)
    return True  # A Go template that cannot be parsed stays, so that chat is refused and not changed in silence.


def jinja_defaults(jinja: str) -> dict[str, bool]:
    """The variables that Ollama sets by default. It turns thinking on wherever a template seems to have it."""
    return {"enable_thinking": True} if "thinking" in _jinja_features(jinja) else {}


def _prefers_jinja(jinja: str, go: GoTemplate) -> bool:
    """Whether the Jinja template can do more, going by the words in each as Ollama does."""
    jinja_features, go_features = _jinja_features(jinja), _go_features(go)
    # A round trip is a call and its result, both shown in the prompt.
    jinja_round_trips = bool(re.search("tool_calls|assistant_tool_call", jinja) and _SHOWS_RESULTS.search(jinja))
    go_round_trips = {"tools", "toolcalls"} <= go.names and any(word in go.source for word in _GO_SHOWS_RESULTS)
    if len(jinja_features) > len(go_features):
        return jinja_round_trips or not go_round_trips
    return jinja_features == go_features and jinja_round_trips and not go_round_trips


def _jinja_features(source: str) -> set[str]:
    has_tags = "<think>" in source and "</think>" in source
    strips_reasoning = re.search(r"""content\.split\(['"]</think>['"]\)""", source)
    thinks = has_tags or (strips_reasoning and not re.search("reasoning_content|<SPECIAL_12>", source))
    features = {"tools": "tools" in source or "tool_call" in source, "thinking": thinks}
    return {name for name, is_there in features.items() if is_there}


def _go_features(template: GoTemplate) -> set[str]:
    features = {"tools": "tools" in template.names, "insert": template.can_infill, "thinking": template.thinks}
    return {name for name, is_there in features.items() if is_there}
