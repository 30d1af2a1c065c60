"""Reads a folder's tokenizer, its named tokens and its chat templates."""

from pathlib import Path
from typing import Any

import tokenizers

from forecheck import checks
from forecheck.checkpoints.source import PROCESSOR_TEMPLATE, TOOL_TEMPLATE, Source, damaged
from forecheck.errors import ModelError
from forecheck.files import read_text


def read_tokenizer(source: Source) -> tokenizers.Tokenizer:
    path = source.require("tokenizer.json")
    text = read_text(path, ModelError)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as cause:  # The library raises nothing narrower.
        source.json(path.name)  # Raises a more exact error for a JSON syntax mistake or a truncated file.
        raise damaged(path, cause) from None
    # Some files keep truncation or padding from training, which would silently change a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def named_tokens(source: Source) -> dict[str, str]:
    """The text of "bos_token", "eos_token" and the like."""
    spellings = (
        (key, value.get("content") if isinstance(value, dict) else value)
        for file in ("special_tokens_map.json", "tokenizer_config.json")
        for key, value in source.json(file).items()
        if key.endswith("_token")
    )
    return {key: spelling for key, spelling in spellings if isinstance(spelling, str)}


def end_tokens(source: Source, tokenizer: tokenizers.Tokenizer) -> frozenset[int]:
    """The end tokens that the settings name. Chat models often name theirs in only one of the three places."""
    config, spelling = source.json("config.json"), named_tokens(source).get("eos_token")
    tokens = [] if spelling is None else [tokenizer.token_to_id(spelling)]
    for section in (config, config.get("text_config"), source.json("generation_config.json")):
        listed = section.get("eos_token_id") if isinstance(section, dict) else None
        tokens += listed if isinstance(listed, list) else [listed]
    return frozenset(filter(checks.is_integer, tokens))


def chat_templates(source: Source) -> tuple[str | None, str | None]:
    """The default template, and the one for requests with tools."""
    settings = source.json("tokenizer_config.json")
    if not settings.get("chat_template"):
        settings["chat_template"] = source.json(PROCESSOR_TEMPLATE).get("chat_template")
    return (
        _chat_template(source.folder / "chat_template.jinja", settings, "default"),
        _chat_template(source.folder / TOOL_TEMPLATE, settings, "tool_use"),
    )


def _chat_template(path: Path, settings: dict[str, Any], name: str) -> str | None:
    if path.is_file():
        return read_text(path, ModelError)
    given = settings.get("chat_template")
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    named = (entry.get("template") for entry in entries if isinstance(entry, dict) and entry.get("name") == name)
    return template if isinstance(template := next(named, None), str) and template else None
