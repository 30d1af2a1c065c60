"""Turns a reasoning effort into the nearest that a template takes, which is found by trial rendering."""

import re
from functools import cached_property
from os.path import commonprefix

from forecheck.text.chat import probes
from forecheck.text.chat.template import ChatTemplate
from forecheck.text.structured.keywords import Json

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_OPTION = "reasoning_effort"
_VARIABLES = (_OPTION, "thinking_effort", "reasoning_strength")
_ALIASES = {"no_think": "none"}
_UNKNOWN_LEVEL = "probeeffort"


class EffortMapper:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        read = (name for name in _VARIABLES if re.search(rf"\b{name}\b", template.source))
        self._variable = next(read, _OPTION)

    def map_options(self, options: Json) -> Json:
        """The options, with `reasoning_effort` as the nearest level that the template takes. Other values stay."""
        if (effort := options.get(_OPTION)) not in LEVELS or not self.level_words:
            return options
        wanted = LEVELS.index(effort)
        # Only "none" may turn thinking off. Of two levels that are equally near, the higher wins.
        levels = [level for level in self.level_words if level != "none" or effort == "none"] or [effort]
        nearest = min(levels, key=lambda level: (abs(LEVELS.index(level) - wanted), -LEVELS.index(level)))
        others = {name: value for name, value in options.items() if name != _OPTION}
        return {self._variable: self.level_words.get(nearest, nearest)} | others

    @cached_property
    def level_words(self) -> dict[str, str]:
        """The template's word for each level that it takes. Empty if the effort does not change the prompt."""
        if self._variable not in self._template.source:
            return {}
        fallback = self._prompt(_UNKNOWN_LEVEL)
        prompts = {word: prompt for word in (*LEVELS, *_ALIASES) if (prompt := self._prompt(word))}
        distinct = {word: prompt for word, prompt in prompts.items() if prompt != fallback}
        if not distinct:
            return {}
        words = [*distinct, *self._default_levels(fallback, distinct, prompts.keys() - distinct.keys())]
        return {_ALIASES.get(word, word): word for word in reversed(words)}

    def _default_levels(self, fallback: str, distinct: dict[str, str], others: set[str]) -> list[str]:
        """The levels that the template's default stands for, which is what it renders for an unknown word."""
        if named := [word for word in sorted(others) if re.search(f"['\"]{word}['\"]", self._template.source)]:
            return named
        if "medium" in others:
            return ["medium"]
        if all(_only_adds(fallback, prompt) for prompt in distinct.values()):
            return []
        # The default is the last branch of a choice, so it stands for the side of "medium" that has no branch.
        sides = {"low": {"minimal", "low"}, "high": {"high", "xhigh", "max"}}
        return [word for word, side in sides.items() if side <= others]

    def _prompt(self, word: str) -> str:
        variables = {"enable_thinking": True, self._variable: word}
        return probes.try_render(self._template, [probes.USER_TURN], probes.TOOLS, variables)


def _only_adds(before: str, after: str) -> bool:
    return after.endswith(before[len(commonprefix([before, after])) :])  # noqa: RUF071
