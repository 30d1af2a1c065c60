"""Tells from two prompts' messages whether a conversation has gone on without an earlier answer."""

from collections.abc import Sequence
from dataclasses import dataclass

# A last message that differs in more tokens than this may be another chat's document, and is too dear to give up.
_LONGEST_EDIT = 512
# A turn adds an answer and the reply to it.
_MESSAGES_PER_TURN = 2


@dataclass
class Turn:
    """A request's place in its conversation. The lengths are those of prefixes of its prompt."""

    messages: int
    edit_length: int  # what a retry or an edit of the last message shares with the prompt
    history_length: int  # the closed messages, without the opening of the answer, which the next turn may lack
    first_history_length: int  # that of the earliest request which this one continues, as in a loop of tool calls

    @classmethod
    def of_prompt(cls, length: int, message_ends: Sequence[int]) -> "Turn":
        """Chats that share only their first message, such as a system prompt, are no edits of one another."""
        history = max(message_ends[-1], length - _LONGEST_EDIT) if message_ends else length
        edit = max(message_ends[1], message_ends[-2], length - _LONGEST_EDIT) if len(message_ends) > 1 else length
        return cls(len(message_ends), edit, history, history)

    def follow(self, earlier: "Turn", shared: int) -> None:
        """Takes over the start of an earlier turn's conversation, if the `shared` tokens hold all its messages."""
        if shared >= earlier.history_length:
            self.first_history_length = min(self.first_history_length, earlier.first_history_length)

    def replaces(self, earlier: "Turn", shared: int) -> bool:
        """Whether this is a retry, an edit or a sequel of an earlier turn, whose text it leaves after `shared` tokens.

        The next turn may leave it far back, since a template may drop all the thoughts of a loop of tool calls at once.
        """
        added = self.messages - earlier.messages
        if added <= 0:
            return added == 0 and shared >= earlier.edit_length
        return shared >= (earlier.first_history_length if added <= _MESSAGES_PER_TURN else earlier.history_length)
