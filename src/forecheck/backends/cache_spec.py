"""How much memory a text takes in a model's cache, by groups of layers."""

from collections.abc import Sequence
from dataclasses import dataclass

from forecheck.models.layers import LayerGroup

# Rows of a prefill pass on a CPU: enough to hide the weights' loading, and few enough to stay in its cache.
PREFILL_ROWS = 128
# The slots in a page of the native cache.
PAGE_TOKENS = 64
# Tokens that a text may take beyond its length: a draft, a page that is partly filled, and a copy of a shared one.
HEADROOM = 192
# Sliding layers keep this many tokens beyond their window, since the next prompt may differ shortly before the end.
_SLIDING_ROLLBACK = 128


@dataclass
class CacheSpec:
    groups: Sequence[LayerGroup]
    prefill_rows: int = PREFILL_ROWS

    @property
    def keeps_all_tokens(self) -> bool:
        """Whether a sequence can be cut back to any length: true without sliding-window or recurrent layers."""
        return not any(group.window or group.state_bytes for group in self.groups)

    @property
    def is_recurrent(self) -> bool:
        return any(group.state_bytes for group in self.groups)

    @property
    def rollback_tokens(self) -> int:
        """How far back a sequence that frees old tokens can be cut. A state that lagged would cost extra steps."""
        return 0 if self.is_recurrent else _SLIDING_ROLLBACK

    @property
    def bytes_per_token(self) -> int:
        """While no window is full."""
        return sum(group.bytes_per_token for group in self.groups)

    @property
    def headroom(self) -> int:
        """The bytes that a running text may take beyond its `size`.

        For a recurrent group that is a second state. Its size has room for a prefill chunk, and so for any draft.
        """
        return sum(group.state_bytes or HEADROOM * group.bytes_per_token for group in self.groups)

    def with_groups(self, groups: Sequence[LayerGroup]) -> "CacheSpec":
        return CacheSpec([*self.groups, *groups], self.prefill_rows)

    def size(self, length: int) -> int:
        """The most bytes that a text holds while it grows to `length`."""
        return sum(group.bytes_per_token * self.held(group, length) + group.state_bytes for group in self.groups)

    def read_bytes(self, length: int) -> int:
        """What a row reads, after this many tokens."""
        return sum(g.bytes_per_token * min(length, g.window or length) + g.state_bytes for g in self.groups)

    def held(self, group: LayerGroup, length: int) -> int:
        """How many of a text's last tokens. Pages are freed whole, and only before a pass."""
        if not group.window:
            return length
        return min(length, group.window + self.rollback_tokens + self.prefill_rows + PAGE_TOKENS)
