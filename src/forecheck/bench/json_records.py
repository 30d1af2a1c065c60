"""Reads prompts from JSON Lines or a JSON array. A broken record does not affect the others."""

import json
import re
from collections.abc import Iterator
from functools import partial

from forecheck import PromptError
from forecheck.bench.records import InvalidRecord, PromptRecord, parse_record
from forecheck.files import reject_duplicate_keys, trailing_comma

_VALUE = re.compile(r"[^\s,\[\]]")
_AFTER_VALUE = re.compile(r'[ \t]*(?:[\n,\]{\["]|\Z)')
_STRING_OR_BRACE = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[{}]')


def looks_like_json(text: str, lines: list[str]) -> bool:
    is_mostly_json = 2 * sum(bool(re.match(r'\s*\{\s*"', line)) for line in lines) >= len(lines)
    return is_mostly_json or bool(re.match(r'\s*(\[\s*["{]|\{\s*")', text))


def parse_json_records(text: str, name: str) -> Iterator[PromptRecord | InvalidRecord]:
    """Records are read as a stream of values, so an indented file or one big array works too."""
    position, number, count = 0, 1, 0
    while start := _VALUE.search(text, position):
        begin, count = start.start(), count + 1
        number += text.count("\n", position, begin)
        location = f"{name}, line {number}"
        decoder = json.JSONDecoder(object_pairs_hook=partial(reject_duplicate_keys, f"{location},", PromptError))
        try:
            record, position = decoder.raw_decode(text, begin)
            if not _AFTER_VALUE.match(text, position):
                raise json.JSONDecodeError("Extra data", text, position)
        except (ValueError, RecursionError) as cause:
            position = _end_of_broken_record(text, begin)
            fault = _error_message(name, number, cause)
            if re.search(r'\{\s*"', text[begin + 1 : position]):  # The broken record may contain later ones.
                last = number + text.count("\n", begin, position)
                fault += f" It is taken to end in line {last}, after {text[begin:position][-30:]!r}."
            yield InvalidRecord(fault, str(count))
        else:
            yield parse_record(record.items() if isinstance(record, dict) else [("prompt", record)], location, count)
        number += text.count("\n", begin, position)


def _error_message(name: str, number: int, cause: Exception) -> str:
    if isinstance(cause, PromptError):
        return str(cause)
    if isinstance(cause, json.JSONDecodeError) and (fault := trailing_comma(name, cause)):
        return fault
    reason = getattr(cause, "msg", "too deep or too large").removesuffix(" at")
    where = f" in line {line}" if (line := getattr(cause, "lineno", number)) != number else ""
    return f"{name}, line {number}, is not valid JSON ({reason}{where})."


def _end_of_broken_record(text: str, begin: int) -> int:
    """The offset where a record's braces close, or its line ends unless its "{" has a line to itself."""
    line_end = found if (found := text.find("\n", begin)) >= 0 else len(text)
    limit, depth = len(text) if text[begin:line_end].strip() == "{" else line_end, 0
    for token in _STRING_OR_BRACE.finditer(text, begin, limit) if text[begin] == "{" else ():
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            is_followed = re.compile(r"[ \t]*,\s*\{").match(text, token.end())
            return token.end() if is_followed or token.end() > line_end else line_end
    return limit
