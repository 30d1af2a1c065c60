"""How much memory a sequence takes in a model's KV cache, by groups of layers."""

from collections.abc import Sequence
from dataclasses import dataclass

from forecheck._core import PAGE_TOKENS
from forecheck.models.layers import LayerGroup

# The prefill chunk on a CPU: enough rows to amortise reading the weights, and few enough to stay in the CPU's cache.
PREFILL_ROWS = 128
# The most draft tokens of one request in a pass, unless its model is streamed.
MAX_DRAFT_TOKENS = 47
# Tokens that a sequence may hold beyond its length: such a draft, a partly filled page, and a shared page's copy.
HEADROOM_TOKENS = 192
# Sliding layers keep this many tokens beyond their window, since the next prompt may differ shortly before the end.
_SLIDING_ROLLBACK_TOKENS = 128


@dataclass
class CacheSpec:
    groups: Sequence[LayerGroup]
    prefill_rows: int = PREFILL_ROWS
    max_draft_tokens: int = MAX_DRAFT_TOKENS

    @property
    def keeps_all_tokens(self) -> bool:
        """Whether a sequence can be cut back to any length: true without sliding-window or recurrent layers."""
        return not any(group.window or group.state_bytes for group in self.groups)

    @property
    def is_recurrent(self) -> bool:
        return any(group.state_bytes for group in self.groups)

    @property
    def rollback_tokens(self) -> int:
        """How many tokens a sequence that frees old ones can roll back. A lagging recurrent state would cost steps."""
        return 0 if self.is_recurrent else _SLIDING_ROLLBACK_TOKENS

    @property
    def bytes_per_token(self) -> int:
        """The bytes that one more token takes, as long as no sliding window is full."""
        return sum(group.bytes_per_token for group in self.groups)

    @property
    def headroom(self) -> int:
        """The bytes that a running sequence may take beyond its `size`.

        A recurrent group needs a second state, and no more: its size has room for a prefill chunk, so for any draft.
        """
        tokens = HEADROOM_TOKENS + self.max_draft_tokens - MAX_DRAFT_TOKENS
        return sum(group.state_bytes or tokens * group.bytes_per_token for group in self.groups)

    def size(self, length: int) -> int:
        """The most bytes that a sequence holds while it grows to `length` tokens."""
        return sum(g.bytes_per_token * self.tokens_held(g, length) + g.state_bytes for g in self.groups)

    def read_bytes(self, length: int) -> int:
        """The bytes of cache that one row reads at a context of `length` tokens."""
        return sum(g.bytes_per_token * min(length, g.window or length) + g.state_bytes for g in self.groups)

    def tokens_held(self, group: LayerGroup, length: int) -> int:
        """The most tokens that a group holds of a sequence. Pages are freed whole, and only before a pass."""
        if not group.window:
            return length
        return min(length, group.window + self.rollback_tokens + self.prefill_rows + PAGE_TOKENS)
