"""One sequence's keys and values, in the form that the models of transformers call on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from forecheck.backends.torch.devices import upload

_PAGE = 256  # slots


class Span(NamedTuple):
    """How far back a layer attends."""

    kind: str = "full_attention"  # in the words of `config.layer_types`
    window: int | None = None

    def first_seen(self, position: int) -> int:
        """Nothing before this position matters to a row at `position`, or to a later one."""
        return max(0, position - self.window + 1) if self.window else 0


class View(NamedTuple):
    """What the next call of the model is to find in the cache."""

    first_slot: int  # where its rows go
    first_position: int  # the lowest of theirs
    length: int  # how many tokens it is told that there are
    slots: Tensor | None = None  # those that it sees, its own included, if not all up to its own


class SlotCache(Cache):
    """Written in place, by slot, so that dropping a slot takes no work.

    A layer with a sliding window keeps every slot too, and shows only the recent ones. So it can roll back by any
    amount, which transformers' own cannot once the window is full.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        self._layers = [_Layer(span) for span in spans]
        super().__init__(layers=list(self._layers))

    def show(self, view: View) -> None:
        for layer in self._layers:
            layer.view, layer.length = view, view.length

    def stores(self) -> list[Tensor]:
        return [store for layer in self._layers for store in layer.stores if store is not None]

    def prefix(self, length: int) -> "SlotCache":
        """A copy of the first `length` slots."""
        copy = SlotCache([layer.span for layer in self._layers])
        for theirs, ours in zip(copy._layers, self._layers, strict=True):
            theirs.stores = [None if store is None else store[..., :length, :].clone() for store in ours.stores]
        return copy

    def move(self, slots: Sequence[int], start: int) -> None:
        """Copies these slots to `start` and onwards."""
        stores = self.stores()
        if stores and list(slots) != list(range(start, start + len(slots))):
            sources = upload(np.array(slots), stores[0].device)
            for store in stores:
                store.narrow(-2, start, len(slots)).copy_(store.index_select(-2, sources))


class _Layer(DynamicLayer):
    def __init__(self, span: Span) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.span = span
        self.is_sliding = span.window is not None
        self.stores: list[Tensor | None] = [None, None]  # keys and values [1, heads, room, head width]
        self.view, self.length = View(0, 0, 0), 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = shown = self._write(0, key_states), self._write(1, value_states)
        self.length += key_states.shape[-2]
        self.is_initialized = True
        return shown

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        hidden = self.span.first_seen(self.view.first_position)
        return self.length + query_length - hidden, hidden

    def _write(self, which: int, states: Tensor) -> Tensor:
        """Returns what the rows attend to."""
        store, (start, position, _, slots) = self.stores[which], self.view
        end, hidden = start + states.shape[-2], self.span.first_seen(position)
        if store is None or store.shape[-2] < end:
            grown = states.new_zeros(*states.shape[:-2], -(-end // _PAGE) * _PAGE, states.shape[-1])
            if store is not None:
                grown[..., : store.shape[-2], :] = store
            store = self.stores[which] = grown
        store[..., start:end, :] = states
        return store[..., hidden:end, :] if slots is None else store.index_select(-2, slots[hidden:])
