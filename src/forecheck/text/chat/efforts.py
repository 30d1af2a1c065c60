"""Turns a reasoning effort into the nearest that a template takes, which is found by trial rendering."""

import re
from functools import cached_property
from os.path import commonprefix

from forecheck.text.chat import probes
from forecheck.text.chat.template import ChatTemplate
from forecheck.text.structured.schemas import Json

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_OPTION = "reasoning_effort"
_VARIABLES = (_OPTION, "thinking_effort", "reasoning_strength")
_OTHER_SPELLINGS = {"no_think": "none"}
_NONSENSE = "probeeffort"


class Efforts:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        read = (name for name in _VARIABLES if re.search(rf"\b{name}\b", template.source))
        self._variable = next(read, _OPTION)

    def fitted(self, options: Json) -> Json:
        """A value that is no level is left to the template, and so is one under the template's own variable."""
        if (effort := options.get(_OPTION)) not in LEVELS or not self.spellings:
            return options
        wanted = LEVELS.index(effort)
        # Only "none" may turn thinking off. Of two that are as near, the higher wins.
        levels = [level for level in self.spellings if level != "none" or effort == "none"] or [effort]
        nearest = min(levels, key=lambda level: (abs(LEVELS.index(level) - wanted), -LEVELS.index(level)))
        others = {name: value for name, value in options.items() if name != _OPTION}
        return {self._variable: self.spellings.get(nearest, nearest)} | others

    @cached_property
    def spellings(self) -> dict[str, str]:
        """The template's word for each level that it takes. It is empty if efforts change nothing."""
        if self._variable not in self._template.source:
            return {}
        fallback = self._prompt(_NONSENSE)
        prompts = {word: prompt for word in (*LEVELS, *_OTHER_SPELLINGS) if (prompt := self._prompt(word))}
        distinct = {word: prompt for word, prompt in prompts.items() if prompt != fallback}
        if not distinct:
            return {}
        words = [*distinct, *self._meant_by_fallback(fallback, distinct, prompts.keys() - distinct.keys())]
        return {_OTHER_SPELLINGS.get(word, word): word for word in reversed(words)}

    def _meant_by_fallback(self, fallback: str, distinct: dict[str, str], others: set[str]) -> list[str]:
        """A template that passes over unknown words has a default, which renders as they do and is a level too."""
        if named := [word for word in sorted(others) if re.search(f"['\"]{word}['\"]", self._template.source)]:
            return named
        if "medium" in others:
            return ["medium"]
        if all(_only_adds(fallback, prompt) for prompt in distinct.values()):
            return []
        # It is the last branch of a choice, so it stands for the side of "medium" that has no branch.
        sides = {"low": {"minimal", "low"}, "high": {"high", "xhigh", "max"}}
        return [word for word, side in sides.items() if side <= others]

    def _prompt(self, word: str) -> str:
        variables = {"enable_thinking": True, self._variable: word}
        return probes.attempt(self._template, [probes.ASKED], probes.TOOLS, variables)


def _only_adds(before: str, after: str) -> bool:
    return after.endswith(before[len(commonprefix([before, after])) :])  # noqa: RUF071
