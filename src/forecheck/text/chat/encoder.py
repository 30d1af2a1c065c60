"""Turns chat messages into token ids, and says what markup their answer may have."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import islice

from tokenizers import Tokenizer

from forecheck.errors import OptionError, PromptError
from forecheck.message_keys import CALL_KEYS
from forecheck.text.chat.conversation import Conversations
from forecheck.text.chat.detection import Detection
from forecheck.text.chat.efforts import LEVELS
from forecheck.text.chat.messages import Message, check_message
from forecheck.text.chat.template import ChatTemplate
from forecheck.text.encoding import require_unicode, too_long
from forecheck.text.literal import LiteralSpecials
from forecheck.text.structured.markdown_code import open_fence
from forecheck.text.structured.markup import TAG, TAGS, Dialect, Markup, Thinking
from forecheck.text.structured.settings import Structure

# Rendering takes about 20 microseconds for each message, so a conversation of more is first tried in part.
_MANY_MESSAGES = 4096
_FIRST_SAMPLE = 256


class ChatEncoder:
    """Templates are compiled and tried on first use, so that loading does not wait for them."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        named_tokens: Mapping[str, str],
        end_tokens: Collection[int] = (),
        tool_template: str | None = None,
        opening: Sequence[Mapping[str, str]] = (),
    ) -> None:
        self._tokenizer, self._end_tokens, self._opening = tokenizer, end_tokens, opening
        self._template = ChatTemplate(template, named_tokens)
        self._tool_template = ChatTemplate(tool_template, named_tokens) if tool_template else None

    @property
    def can_think(self) -> bool:
        return self._without_tools.detection.can_think

    @property
    def can_call_tools(self) -> bool:
        """Not if the template has a format for calls that is not understood."""
        return self._with_tools.detection.foreign_calls is None

    @property
    def can_call_in_parallel(self) -> bool:
        return self.can_call_tools and self._with_tools.detection.markup.calls.next is not None

    @property
    def reasoning_efforts(self) -> tuple[str, ...]:
        """The levels that the template takes, from the lowest. It is empty if an effort changes nothing."""
        return tuple(level for level in LEVELS if level in self._without_tools.efforts.spellings)

    @property
    def markups(self) -> set[Markup]:
        return {self._without_tools.detection.markup, self._with_tools.detection.markup}

    def encode(
        self, messages: Sequence[object], structure: Structure, context: int | None
    ) -> tuple[list[int], Dialect]:
        if context is not None and len(messages) >= context:  # Rendering so many would take seconds.
            raise too_long(len(messages), context, is_lower_bound=True)
        if context is not None and len(messages) > _MANY_MESSAGES:
            self._check_beginning(messages, structure, context)
        conversations = self._with_tools if structure.tools else self._without_tools
        rendered, hidden = self._render(messages, structure)
        if structure.continues:
            dialect = _continuing(conversations.detection.markup, hidden[-1]["content"], structure)
        else:
            dialect = _dialect(conversations.detection, rendered.rstrip())
        return self._literals.encode(rendered, context), dialect

    def _render(self, messages: Sequence[object], structure: Structure) -> tuple[str, list[Message]]:
        """The template's output, and the messages as it got them."""
        checked = [check_message(message, index, self._template_keys) for index, message in enumerate(messages)]
        hidden = list(map(self._hide, self._opened(checked)))
        tools, options = self._literals.hide([structure.tools, structure.template_options])
        conversations = self._with_tools if tools else self._without_tools
        return require_unicode(conversations.render(hidden, tools, options, structure), "A message"), hidden

    def _check_beginning(self, messages: Sequence[object], structure: Structure, context: int) -> None:
        """Refuses a conversation whose first messages alone fill the context."""
        size = _FIRST_SAMPLE
        while size < 0.9 * len(messages):
            # Templates leave out the thoughts before a user's message, so the next of those must come along.
            users = (each for each in messages[size:] if isinstance(each, Mapping) and each.get("role") == "user")
            try:
                rendered, _ = self._render([*messages[:size], *islice(users, 1)], structure)
            except PromptError:
                return  # The whole conversation decides whether the template takes it.
            if (count := len(self._literals.encode(rendered, context))) >= context:
                raise too_long(count, context, is_lower_bound=True)
            size = int(size * max(1.25, 1.05 * context / max(1, count)))

    @cached_property
    def _template_keys(self) -> set[str]:
        """Some templates show calls or their results under keys of their own."""
        return {key for key in CALL_KEYS if re.search(rf"""[.'"]{key}\b""", self._template.source)}

    def _opened(self, messages: list[Message]) -> list[Message]:
        """After the model's own messages. A conversation's system message replaces the model's."""
        own = [check_message(message, index) for index, message in enumerate(self._opening)]
        if messages[0]["role"] in ("system", "developer"):
            return [messages[0], *(each for each in own if each["role"] != "system"), *messages[1:]]
        return own + messages

    @cached_property
    def _without_tools(self) -> Conversations:
        return self._conversations(self._template)

    @cached_property
    def _with_tools(self) -> Conversations:
        return self._conversations(self._tool_template) if self._tool_template else self._without_tools

    def _conversations(self, template: ChatTemplate) -> Conversations:
        tokenizer = self._tokenizer
        added = tokenizer.get_added_tokens_decoder()
        ends = [added[token].content for token in self._end_tokens if token in added]
        return Conversations(template, Detection(template, ends, lambda tag: tokenizer.token_to_id(tag) is not None))

    @cached_property
    def _literals(self) -> LiteralSpecials:
        own = (tag for markup in self.markups for mark in markup.marks() for tag in TAG.findall(mark))
        sources = (template.source for template in (self._template, self._tool_template) if template)
        return LiteralSpecials(self._tokenizer, {*TAGS, *own, *TAG.findall("".join(sources))})

    def _hide(self, message: Message) -> Message:
        """A system message may teach the tags, and a template looks for them in the assistant's earlier text."""
        keeps_tags = message["role"] in ("system", "developer", "assistant")
        if len(message) == 2 and (keeps_tags or message["role"] == "user"):  # It has only a role and its text.
            hide = self._literals.hide_declared if keeps_tags else self._literals.hide
            return message | {"content": hide(message["content"])}
        hidden: Message = self._literals.hide(message | {"content": ""} if keeps_tags else message)
        if keeps_tags:
            hidden["content"] = self._literals.hide_declared(message["content"])
        return hidden


def _dialect(detection: Detection, rendered: str) -> Dialect:
    markup = detection.markup
    opening, closing = markup.thought
    # K2 Horizon has a pair of tags for each effort, such as `<ifm|think_fast>` beside `<ifm|think>`.
    if closing == f"</{opening[1:]}" and (own := re.search(rf"{re.escape(opening[:-1])}_\w+>\Z", rendered[-100:])):
        return Dialect("open", markup._replace(thought=(own[0], f"</{own[0][1:]}")))
    return Dialect(_thinking(detection, rendered), markup)


def _thinking(detection: Detection, rendered: str) -> Thinking:
    opening, closing = detection.markup.thought
    if not detection.can_think:
        return "unexpected"
    if rendered.endswith(opening):
        return "open"
    # With channels, the same words close a thought and open a turn.
    return "never" if rendered.endswith(closing) and not detection.markup.text_openings else "optional"


def _continuing(markup: Markup, begun: str, structure: Structure) -> Dialect:
    opening, closing = markup.thought
    if begun.rfind(opening) > begun.rfind(closing):
        return Dialect("open", markup)
    if structure.has_value and begun.rpartition(closing)[2].strip():
        message = (
            f"{structure.grammar_option} holds the answer from its start, so a message cannot be continued under it."
        )
        raise OptionError(message, param="continue_final_message")
    return Dialect("never", markup, is_in_text=True, open_fence=open_fence(begun.rpartition(closing)[2]))
