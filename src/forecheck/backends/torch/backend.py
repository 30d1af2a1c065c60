"""Runs rows through a model of transformers."""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from forecheck.backends.protocol import Row
from forecheck.backends.torch.blueprint import stated_context
from forecheck.backends.torch.cache import SlotCache, Span, View
from forecheck.backends.torch.devices import computing, release_memory, upload, wait_for, without_cudnn_attention
from forecheck.backends.torch.masks import tree_masks
from forecheck.backends.torch.slots import Slots

# Models keep scratch state in their modules, and PyTorch has one thread count and one choice of attention kernels.
_turn = threading.Lock()


@contextmanager
def taking_turn(threads: int) -> Iterator[None]:
    """Goes around every call of a model."""
    with _turn, without_cudnn_attention():
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        yield


class TorchBackend:
    """Each sequence of a pass takes a call of the model. Unless `supports_trees`, so does each branch of a tree."""

    def __init__(self, model: PreTrainedModel, spans: Sequence[Span], supports_trees: bool, threads: int) -> None:
        config = model.config.get_text_config(decoder=True)
        self.vocab_size: int = config.vocab_size
        self.supports_trees = supports_trees
        self._model, self._device, self._dtype = model, model.device, model.dtype
        self._spans = spans
        self._threads = threads
        self._misleading_length = _misleading_length(config)
        accepted = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in accepted else "past_key_values"
        self._can_skip_logits = "logits_to_keep" in accepted
        self._sequences: dict[int, tuple[Slots, SlotCache]] = {}

    @computing()
    def run(self, rows: Sequence[Row]) -> Tensor:
        calls = []
        with taking_turn(self._threads):
            for sequence, group in groupby(rows, lambda row: row.sequence):
                if sequence not in self._sequences:
                    self._sequences[sequence] = Slots(), SlotCache(self._spans)
                (slots, cache), own = self._sequences[sequence], list(group)
                parts = [own] if self.supports_trees else _chains(own, len(slots))
                calls += [self._call(part, slots, cache) for part in parts]
        if not any(row.wants_logits for row in rows):
            wait_for(self._device)
        return (calls[0] if len(calls) == 1 else torch.cat(calls)).float()

    def keep(self, sequence: int, length: int, branch: Sequence[int] = ()) -> None:
        if not length and not branch:
            self._sequences.pop(sequence, None)
            return
        slots, cache = self._sequences[sequence]
        if branch:
            with computing():
                cache.move(branch, length)
        slots.keep(length, branch)

    def close(self) -> None:
        del self._model, self._sequences
        release_memory()

    def release(self, sequence: int, length: int) -> int:
        """Every layer keeps every token."""
        return 0

    @computing()
    def fork(self, source: int, sequence: int, length: int) -> None:
        slots = Slots()
        slots.trunk = length
        self._sequences[sequence] = slots, self._sequences[source][1].prefix(length)

    def cache_bytes(self) -> int:
        return sum(store.nbytes for _, cache in self._sequences.values() for store in cache.stores())

    def waste(self, sequence: int, count: int) -> None:
        """Fills slots with guesses that nothing descends from, at no cost. It is for the self-check."""
        for _ in range(count):
            self._sequences[sequence][0].append(0)

    def _call(self, rows: Sequence[Row], slots: Slots, cache: SlotCache) -> Tensor:
        start = len(slots)
        for row in rows:
            slots.append(row.parent)
        positions = [slots.lineage(slot).position for slot in range(start, len(slots))]
        tokens, placed = upload(np.array([[row.token for row in rows], positions]), self._device)
        arguments: dict[str, Any] = {self._cache_argument: cache, "use_cache": True}
        if slots.trunk == len(slots):
            cache.show(View(start, start, start))
        elif self.supports_trees:
            cache.show(View(start, min(positions), self._misleading_length))
            masks = tree_masks(slots, placed, set(self._spans), self._dtype)
            arguments |= {"position_ids": placed[None], "attention_mask": masks}
        else:
            # The branch and its ancestors are gathered, so that the model sees an ordinary text.
            history = upload(slots.lineage(len(slots) - 1).slots(), self._device)
            cache.show(View(start, positions[0], positions[0], history))

        wanted = [index - len(rows) for index, row in enumerate(rows) if row.wants_logits]  # counted from the end
        count = -wanted[0] if wanted else 1
        if self._can_skip_logits:
            arguments["logits_to_keep"] = count
        logits: Tensor = self._model(input_ids=tokens[None], **arguments).logits[0, -count:]
        return logits if len(wanted) == count else logits[upload(np.array(wanted, np.int64), self._device)]


def _misleading_length(config: PreTrainedConfig) -> int:
    """A cache's length says nothing of where a tree's rows are, so this one fails the self-check if it is used.

    It stays within any table of positions, since on CUDA one index out of range ends all the work of the process.
    """
    has_table = not getattr(config, "rope_parameters", None)
    return min(1 << 15, context // 2) if has_table and (context := stated_context(config)) else 1 << 15


def _chains(rows: Sequence[Row], first_slot: int) -> Iterator[Sequence[Row]]:
    """Cuts before each row that is no child of the one before it."""
    cuts = [index for index, row in enumerate(rows) if not index or row.parent != first_slot + index - 1]
    return (rows[start:end] for start, end in pairwise([*cuts, len(rows)]))
