"""One sequence's keys and values, as a `Cache` for transformers' models."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from forecheck.backends.torch.devices import upload

_GROWTH_SLOTS = 256  # A layer's buffers grow in steps of this many slots.


class AttentionSpan(NamedTuple):
    """How far back a layer attends."""

    kind: str = "full_attention"  # as in `config.layer_types`
    window: int | None = None

    def first_visible_position(self, position: int) -> int:
        """The earliest position that a row at `position`, or at a later one, attends to."""
        return max(0, position - self.window + 1) if self.window else 0


class CacheView(NamedTuple):
    """How the cache is to look to the next call of the model."""

    first_slot: int  # where the call's rows are written
    first_position: int  # the lowest position of those rows
    length: int  # the cache length that is reported to the model
    slots: Tensor | None = None  # the slots to attend to, the rows' own included; None for all up to theirs


class SlotCache(Cache):
    """Keys and values are written in place, by slot, so dropping a slot takes no work.

    A sliding-window layer keeps every slot too, and exposes only the recent ones. So it can roll back by any amount,
    which transformers' own cache cannot once the window is full.
    """

    def __init__(self, spans: Sequence[AttentionSpan]) -> None:
        self._layers = [_Layer(span) for span in spans]
        super().__init__(layers=list(self._layers))

    def set_view(self, view: CacheView) -> None:
        for layer in self._layers:
            layer.view, layer.length = view, view.length

    def buffers(self) -> list[Tensor]:
        return [buffer for layer in self._layers for buffer in layer.buffers if buffer is not None]

    def prefix(self, length: int) -> "SlotCache":
        """A copy of the first `length` slots."""
        copy = SlotCache([layer.span for layer in self._layers])
        for copied, original in zip(copy._layers, self._layers, strict=True):
            copied.buffers = [None if full is None else full[..., :length, :].clone() for full in original.buffers]
        return copy

    def move(self, slots: Sequence[int], start: int) -> None:
        """Copies these slots to `start` and onwards."""
        buffers = self.buffers()
        if buffers and list(slots) != list(range(start, start + len(slots))):
            sources = upload(np.array(slots), buffers[0].device)
            for buffer in buffers:
                buffer.narrow(-2, start, len(slots)).copy_(buffer.index_select(-2, sources))


class _Layer(DynamicLayer):
    def __init__(self, span: AttentionSpan) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.span = span
        self.is_sliding = span.window is not None
        self.buffers: list[Tensor | None] = [None, None]  # keys and values [1, heads, capacity, head size]
        self.view, self.length = CacheView(0, 0, 0), 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = visible = self._write(0, key_states), self._write(1, value_states)
        self.length += key_states.shape[-2]
        self.is_initialized = True
        return visible

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first_visible = self.span.first_visible_position(self.view.first_position)
        return self.length + query_length - first_visible, first_visible

    def _write(self, which: int, states: Tensor) -> Tensor:
        """Writes keys (0) or values (1), and returns those that the rows attend to."""
        buffer, (start, position, _, slots) = self.buffers[which], self.view
        end, first_visible = start + states.shape[-2], self.span.first_visible_position(position)
        if buffer is None or buffer.shape[-2] < end:
            grown = states.new_zeros(*states.shape[:-2], -(-end // _GROWTH_SLOTS) * _GROWTH_SLOTS, states.shape[-1])
            if buffer is not None:
                grown[..., : buffer.shape[-2], :] = buffer
            buffer = self.buffers[which] = grown
        buffer[..., start:end, :] = states
        return buffer[..., first_visible:end, :] if slots is None else buffer.index_select(-2, slots[first_visible:])
