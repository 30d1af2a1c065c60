"""Reads files of prompts: plain text with one on each line, or JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from forecheck import Engine, PromptError
from forecheck.files import read_text, trailing_comma

_TEXT_KEYS = ("turns", "messages", "prompt", "question", "text")
_NO_TASK = "prompts"
# Files that were joined have a byte-order mark each.
_VALUE = re.compile(r"[^\s,\[\]\ufeff]")
_AFTER_VALUE = re.compile(r'[ \t]*(?:[\n,\]{\["\ufeff]|\Z)')
_STRING_OR_BRACE = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[{}]')

Content = str | list[dict[str, Any]]  # a user's message, or a whole conversation


@dataclass(frozen=True)
class BenchPrompt:
    content: Content
    task: str
    id: str
    place: str  # for errors

    def checked(self, engine: Engine, raw: bool = False) -> Content:
        """The prompt to pass. It is no list of ids, since a draft may have a chat template of its own."""
        prompt = as_prompt(self.content, engine, raw)
        try:
            engine.encode(prompt, must_fit=True)
        except PromptError as cause:
            raise type(cause)(f"{self.place}: {cause}") from None
        return prompt


@dataclass(frozen=True)
class BadPrompt:
    error: str
    id: str


def as_prompt(content: Content, engine: Engine, raw: bool, system: str | None = None) -> Content:
    """A text becomes a user's message, where there is a template. A conversation keeps its own system message."""
    if isinstance(content, str):
        if system is None and (raw or not engine.info.has_chat_template):
            return content
        content = [{"role": "user", "content": content}]
    has_system = isinstance(content[0], dict) and content[0].get("role") in ("system", "developer")
    return content if system is None or has_system else [{"role": "system", "content": system}, *content]


def read_prompts(path: Path | None) -> list[BenchPrompt]:
    """The prompts of a file, or the built-in ones."""
    text = read_text(path) if path else (resources.files(__package__) / "prompts.jsonl").read_text("utf-8")
    prompts = []
    for prompt in parse_prompts(text, str(path or "prompts.jsonl")):
        if isinstance(prompt, BadPrompt):
            raise PromptError(prompt.error)
        prompts.append(prompt)
    return prompts


def parse_prompts(text: str, name: str) -> list[BenchPrompt | BadPrompt]:
    # Not splitlines, which also splits at characters that JSON allows inside a string.
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise PromptError(f"{name} holds no prompts. Put one on each line, as text or JSON.")
    if name.lower().endswith((".csv", ".tsv")):
        raise PromptError(f"{name} is a table. Save its prompts one on each line, as text or JSON.")
    opens_as_json = re.match(r'\s*(\[\s*["{]|\{\s*")', text)
    is_mostly_json = 2 * sum(bool(re.match(r'\{\s*"', line)) for line in lines.values()) >= len(lines)
    if not (opens_as_json or is_mostly_json or name.lower().endswith((".jsonl", ".ndjson", ".json"))):
        return [BenchPrompt(line, _NO_TASK, str(number), f"{name}, line {number}") for number, line in lines.items()]

    return list(_records(text, name)) or parse_prompts("", name)


def _records(text: str, name: str) -> Iterator[BenchPrompt | BadPrompt]:
    """Records are read as a stream of values, so an indented file or one big array works too."""
    position, number, count = 0, 1, 0
    while start := _VALUE.search(text, position):
        begin, count = start.start(), count + 1
        number += text.count("\n", position, begin)
        try:
            record, position = json.JSONDecoder().raw_decode(text, begin)
            if not _AFTER_VALUE.match(text, position):
                raise json.JSONDecodeError("Extra data", text, position)
        except (ValueError, RecursionError) as cause:
            position = _end_of_broken(text, begin)
            last = number + text.count("\n", begin, position)
            may_hold_others = re.search(r'\{\s*"', text[begin + 1 : position])
            extent = f" It is taken to end in line {last}, after {text[begin:position][-30:]!r}." * bool(
                may_hold_others
            )
            yield BadPrompt(_fault(name, number, cause) + extent, str(count))
        else:
            yield _from_record(record, f"{name}, line {number}", count)
        number += text.count("\n", begin, position)


def _fault(name: str, number: int, cause: Exception) -> str:
    if isinstance(cause, json.JSONDecodeError) and (fault := trailing_comma(name, cause)):
        return fault
    reason = getattr(cause, "msg", "too deep or too large").removesuffix(" at")
    where = f" in line {line}" if (line := getattr(cause, "lineno", number)) != number else ""
    return f"{name}, line {number}, is not valid JSON ({reason}{where})."


def _end_of_broken(text: str, begin: int) -> int:
    """Where its braces close. But a record that does not open with a line to itself ends with its line."""
    line_end = found if (found := text.find("\n", begin)) >= 0 else len(text)
    limit, depth = len(text) if text[begin:line_end].strip() == "{" else line_end, 0
    for token in _STRING_OR_BRACE.finditer(text, begin, limit) if text[begin] == "{" else ():
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            is_followed = re.compile(r"[ \t]*,\s*\{").match(text, token.end())
            return token.end() if is_followed or token.end() > line_end else line_end
    return limit


def _from_record(record: object, place: str, default_id: int) -> BenchPrompt | BadPrompt:
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    content = next((fields[key] for key in _TEXT_KEYS if fields.get(key)), record)
    own_id = str(next(each for each in (fields.get("question_id"), fields.get("id"), default_id) if each is not None))
    if isinstance(content, list) and isinstance(content[0], str):
        content = content[0]
    if not isinstance(content, list) and not (isinstance(content, str) and content.strip()):
        return BadPrompt(f'{place}, has no prompt. Give it a "prompt", "turns" or "messages".', own_id)
    return BenchPrompt(content, str(fields.get("task") or fields.get("category") or _NO_TASK).strip(), own_id, place)
