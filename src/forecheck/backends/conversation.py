"""Detects dead branches: tells from two prompts whether a conversation has gone on without an earlier answer."""

from collections.abc import Sequence
from dataclasses import dataclass

# A last message that differs in more tokens than this may be another chat's document, too costly to evict early.
_MAX_EDIT_TOKENS = 512
# A turn adds an answer and the reply to it.
_MESSAGES_PER_TURN = 2


@dataclass
class ConversationTurn:
    """A request's position in its conversation. Each length is that of a prefix of the request's prompt."""

    num_messages: int
    edit_length: int  # the least that a retry, or an edit of the last message, shares with the prompt
    history_length: int  # the closed messages, without the opening of the answer, which the next turn may lack
    first_history_length: int  # the `history_length` of the first request that this one continues, as in a tool loop

    @classmethod
    def of_prompt(cls, length: int, message_ends: Sequence[int]) -> "ConversationTurn":
        """`edit_length` covers at least two messages: chats that share only a system prompt are no edits."""
        history = max(message_ends[-1], length - _MAX_EDIT_TOKENS) if message_ends else length
        edit = max(message_ends[1], message_ends[-2], length - _MAX_EDIT_TOKENS) if len(message_ends) > 1 else length
        return cls(len(message_ends), edit, history, history)

    def continue_from(self, earlier: "ConversationTurn", shared: int) -> None:
        """Takes over the start of an earlier turn's conversation, if the `shared` tokens hold all its messages."""
        if shared >= earlier.history_length:
            self.first_history_length = min(self.first_history_length, earlier.first_history_length)

    def replaces(self, earlier: "ConversationTurn", shared: int) -> bool:
        """Whether this turn retries, edits or follows an earlier one, from which it diverges after `shared` tokens.

        A next turn may diverge far back, since a template may drop all the reasoning of a loop of tool calls at once.
        """
        added = self.num_messages - earlier.num_messages
        if added <= 0:
            return added == 0 and shared >= earlier.edit_length
        return shared >= (earlier.first_history_length if added <= _MESSAGES_PER_TURN else earlier.history_length)
