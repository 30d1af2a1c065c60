"""Goes through a folder of chat templates, such as llama.cpp's `models/templates`, and says which hold.

No model runs. A template's tags are made special tokens of SmolLM2's tokenizer.
"""

import argparse
import json
from collections import Counter
from os.path import commonprefix
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from forecheck import ForecheckError
from forecheck.text.chat.encoder import ChatEncoder
from forecheck.text.chat.jinja_template import JinjaTemplate
from forecheck.text.structured.compiler import GrammarCompiler
from forecheck.text.structured.markup import TAG
from forecheck.text.structured.parser import AnswerParser
from forecheck.text.structured.settings import check_structure

Json = dict[str, Any]

NAMED = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
EDIT = {
    "type": "object",
    "properties": {"new": {"type": "string"}, "old": {"type": "string", "enum": ["é", "nested_value"]}},
}
PROPERTIES: Json = {
    "path": {"type": "string"},
    "text": {"type": "string"},
    "offset": {"type": "integer"},
    "limit": {"type": "number"},
    "force": {"type": "boolean"},
    "edits": {"type": "array", "items": EDIT},
}
PARAMETERS = {"type": "object", "properties": {k: v | {"description": "It."} for k, v in PROPERTIES.items()}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Does.", "parameters": PARAMETERS | {"required": ["path"]}},
    }
    for name in ("edit", "edit_all")
]
ARGUMENTS = {
    "edits": [{"old": "é", "new": "1"}],
    "force": True,
    "limit": 1.5,
    "offset": 40,
    "path": "12",
    "text": "a {\n b<",
}
ASKED = {"role": "user", "content": "Mend it."}


def exchange(number: int, **fields: Any) -> list[Json]:
    call = {"id": f"call{number:05d}", "type": "function", "function": {"name": "edit_all", "arguments": ARGUMENTS}}
    result = {"role": "tool", "tool_call_id": call["id"], "name": "edit_all", "content": f"Result {number}."}
    return [{"role": "assistant", "content": "", "tool_calls": [call], **fields}, result]


def said(role: str, number: int) -> Json:
    return {"role": role, "content": f"Words {number}."}


USUAL = [
    [said("system", 0), ASKED],
    [ASKED, *exchange(1, reasoning_content="Hm."), *exchange(2)],
    [ASKED, *exchange(1), said("assistant", 3) | {"reasoning_content": "Hm."}, said("user", 4)],
]
AWKWARD = [
    [said("system", 0), said("developer", 1), said("user", 2), said("user", 3)],
    [said("system", 0), ASKED, *exchange(1), said("user", 2), said("system", 3)],
    [
        said("assistant", 0),
        said("assistant", 1),
        ASKED,
        said("developer", 2),
        *exchange(3, content="So.", reasoning_content="Hm."),
    ],
    [said("system", 0), exchange(1)[1], ASKED, *exchange(2)],
]


class Trial:
    def __init__(self, template: str, base: Tokenizer) -> None:
        self.tokenizer = Tokenizer.from_str(base.to_str())
        self.tokenizer.add_special_tokens([tag for tag in TAG.findall(template) if tag[1] in "|｜"])  # noqa: RUF001
        self.encoder = ChatEncoder(self.tokenizer, JinjaTemplate(template, NAMED))
        self.reference = PreTrainedTokenizerFast(tokenizer_object=self.tokenizer, chat_template=template, **NAMED)  # type: ignore[no-untyped-call]
        self.structure = check_structure({"tools": TOOLS})

    def ours(self, messages: list[Json]) -> str:
        try:
            return str(self.tokenizer.decode(self.encoder.encode(messages, self.structure, None)[0], False))
        except ForecheckError:
            return ""

    def theirs(self, messages: list[Json]) -> str:
        try:
            return str(self.reference.apply_chat_template(messages, TOOLS, add_generation_prompt=True, tokenize=False))  # type: ignore[arg-type]
        except Exception:
            return ""

    def source(self) -> str:
        detection = self.encoder._with_tools.detection
        if not self.ours([ASKED]):
            return "refused" if detection.foreign_calls and self.theirs([ASKED]) else "no chat"
        return "written" if detection.writes_calls else "taught" if detection.lists_tools else "Hermes instead"

    def is_equal(self) -> bool:
        """Wherever transformers gives a prompt that has the whole schema and every message."""
        pairs = ((self.ours(messages), self.theirs(messages), messages) for messages in USUAL + AWKWARD)
        return all(
            ours == theirs
            for ours, theirs, messages in pairs
            if holds(theirs, messages)
            and "nested_value" in theirs
            and all(each["role"] != "developer" for each in messages)
        )

    def reads_back(self) -> bool:
        """A call as the template writes it passes the grammar, and is parsed token by token."""
        detection = self.encoder._with_tools.detection
        markup, answer_format = detection.markup, self.encoder.encode([ASKED], self.structure, None)[1]
        text = detection._written(ARGUMENTS).replace("probetoola", "edit_all")
        text = text if detection.writes_calls else markup.calls.write([("edit_all", ARGUMENTS)])
        text = markup.thought[1] + text if answer_format.thinking == "open" else text
        constraint = GrammarCompiler(self.tokenizer, self.tokenizer.get_vocab_size(), ()).compile(
            self.structure, answer_format, [0]
        )
        parser, parts = AnswerParser(self.structure, answer_format), []
        for token in [*self.tokenizer.encode(text).ids, 0]:
            if not constraint.admits([], token):
                return False
            constraint.record(token)
        for character in text:
            parts += parser.push(character).tool_calls
        return bool(parts) and (parts[0].name, json.loads("".join(p.arguments for p in parts))) == (
            "edit_all",
            ARGUMENTS,
        )

    def keeps_prefix(self) -> bool:
        """Over ten rounds, each prompt keeps what came before its answer, or at least what transformers' keeps."""
        messages, kept = [said("system", 0), ASKED], True
        for number in range(10):
            later = messages + exchange(number, content=f"Step {number}." * (number % 2))
            ours, theirs = ([render(messages), render(later)] for render in (self.ours, self.theirs))
            lost = [len(pair[0]) - len(commonprefix(pair)) for pair in (ours, theirs)]  # noqa: RUF071
            kept &= lost[0] <= max(
                lost[1] if theirs[1].count("1.5") > number else 0, len("Here are my reasoning steps:\n")
            )
            messages = later
        return kept


def holds(prompt: str, messages: list[Json]) -> bool:
    calls = sum("tool_calls" in each for each in messages)
    return prompt.count("1.5") >= calls and all(each["content"] in prompt for each in messages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    base = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").backend_tokenizer
    totals = Counter[str]()
    for path in sorted(parser.parse_args().folder.glob("*.jinja")):
        trial = Trial(path.read_text(), base)
        totals[source := trial.source()] += 1
        results = {}
        if source not in ("no chat", "refused"):
            whole = all(holds(trial.ours(messages), messages) for messages in USUAL + AWKWARD)
            whole &= "nested_value" in trial.ours([ASKED])
            results = {
                "equal": trial.is_equal(),
                "whole": whole,
                "call": trial.reads_back(),
                "prefix": trial.keeps_prefix(),
            }
        totals.update(f"{source}: {name}" for name, has_held in results.items() if has_held)
        print(f"{path.stem:<52}{source:<16}", *(f"not {name}" for name, has_held in results.items() if not has_held))
    print(*(f"{count:3} {name}" for name, count in sorted(totals.items())), sep="\n")


if __name__ == "__main__":
    main()
