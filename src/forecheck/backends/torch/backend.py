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

from forecheck.backends.protocol import ImageRows, Row
from forecheck.backends.torch.cache import AttentionSpan, CacheView, SlotCache
from forecheck.backends.torch.cuda_graphs import MAX_GRAPH_ROWS, CudaGraphs, capture_graphs
from forecheck.backends.torch.devices import inference_mode, release_memory, synchronize, upload
from forecheck.backends.torch.masks import layer_masks, tree_masks
from forecheck.backends.torch.model_spec import configured_context
from forecheck.backends.torch.slots import SlotTree

# Models keep scratch state in their modules, and PyTorch has one thread count and one choice of attention kernels.
_model_lock = threading.Lock()


@contextmanager
def exclusive_model_call(threads: int) -> Iterator[None]:
    """Must surround every call of a model. Serialises the calls, and applies this engine's settings."""
    cuda: Any = torch.backends.cuda
    with _model_lock:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        # cuDNN's attention, the default on Hopper and Blackwell, plans for each new shape, and each pass has a new one.
        was_enabled = cuda.cudnn_sdp_enabled()
        cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            cuda.enable_cudnn_sdp(was_enabled)


class TorchBackend:
    """Calls the model once for each sequence in a pass, and without `supports_trees` once for each branch of a tree."""

    def __init__(
        self,
        model: PreTrainedModel,
        spans: Sequence[AttentionSpan],
        supports_trees: bool,
        threads: int,
        graphs: CudaGraphs | None = None,
    ) -> None:
        config = model.config.get_text_config(decoder=True)
        self.vocab_size: int = config.vocab_size
        self.supports_trees, self.graphs = supports_trees, graphs
        self._model, self._device, self._dtype = model, model.device, model.dtype
        self._spans = spans
        self._threads = threads
        self.decoy_length = _decoy_length(config)
        forward_parameters = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in forward_parameters else "past_key_values"
        self._can_skip_logits = "logits_to_keep" in forward_parameters
        self._sequences: dict[int, tuple[SlotTree, SlotCache]] = {}

    @inference_mode()
    def run(self, rows: Sequence[Row], *images: ImageRows) -> Tensor:
        assert not images
        calls = []
        with exclusive_model_call(self._threads):
            for sequence, group in groupby(rows, lambda row: row.sequence):
                if sequence not in self._sequences:
                    self._sequences[sequence] = SlotTree(), SlotCache(self._spans)
                (slots, cache), sequence_rows = self._sequences[sequence], list(group)
                parts = [sequence_rows] if self.supports_trees else _split_into_chains(sequence_rows, len(slots))
                calls += [self._forward(part, slots, cache) for part in parts]
        if not any(row.wants_logits for row in rows):
            synchronize(self._device)
        return (calls[0] if len(calls) == 1 else torch.cat(calls)).float()

    def keep(self, sequence: int, length: int, branch: Sequence[int] = ()) -> None:
        if not length and not branch:
            self._sequences.pop(sequence, None)
            return
        slots, cache = self._sequences[sequence]
        if branch:
            with inference_mode():
                cache.move(branch, length)
        slots.keep(length, branch)

    def close(self) -> None:
        del self._model, self._sequences, self.graphs
        release_memory()

    def release(self, sequence: int, length: int) -> int:
        """Frees nothing: on this backend even sliding layers keep every token."""
        return 0

    @inference_mode()
    def fork(self, source: int, sequence: int, length: int) -> None:
        slots = SlotTree()
        slots.trunk = length
        self._sequences[sequence] = slots, self._sequences[source][1].prefix(length)

    def cache_bytes(self) -> int:
        return sum(buffer.nbytes for _, cache in self._sequences.values() for buffer in cache.buffers())

    @inference_mode()
    def capture_graphs(self) -> CudaGraphs | str:
        """CUDA graphs for a model that supports trees, or the reason why it can have none."""
        with exclusive_model_call(self._threads):
            return capture_graphs(self._call_model, self._spans, self._device, self._dtype)

    def add_dummy_slots(self, sequence: int, count: int) -> None:
        """Appends dummy slots that nothing attends to, without running the model. Only the self-check needs them."""
        for _ in range(count):
            self._sequences[sequence][0].append(0)

    def _forward(self, rows: Sequence[Row], slots: SlotTree, cache: SlotCache) -> Tensor:
        start = len(slots)
        for row in rows:
            slots.append(row.parent)
        positions = [slots.lineage(slot).position for slot in range(start, len(slots))]
        inputs = upload(np.array([[row.token for row in rows], positions]), self._device)
        wanted = [index - len(rows) for index, row in enumerate(rows) if row.wants_logits]  # counted from the end
        count = -wanted[0] if wanted else 1
        if self.graphs and len(rows) <= MAX_GRAPH_ROWS:
            cache.set_view(CacheView(start, min(positions), start))
            logits = self.graphs.run(inputs, cache, layer_masks(slots, inputs[1], self._spans, self._dtype))
        else:
            arguments = self._show_history(slots, cache, positions, inputs[1])
            logits = self._call_model(inputs[0], cache, count, **arguments)
        return logits[-count:] if len(wanted) == count else logits[upload(np.array(wanted, np.int64), self._device)]

    def _show_history(
        self, slots: SlotTree, cache: SlotCache, positions: list[int], position_ids: Tensor
    ) -> dict[str, Any]:
        """Sets the cache's view for the last slots, and returns any further arguments that the model needs."""
        start = len(slots) - len(positions)
        if slots.trunk == len(slots):
            cache.set_view(CacheView(start, start, start))
        elif self.supports_trees:
            cache.set_view(CacheView(start, min(positions), self.decoy_length))
            masks = tree_masks(slots, position_ids, set(self._spans), self._dtype)
            mask = masks if len(masks) > 1 else masks.popitem()[1]
            return {"position_ids": position_ids[None], "attention_mask": mask}
        else:
            # The branch and its ancestors are gathered, so that the model sees an ordinary sequence.
            history = upload(slots.lineage(len(slots) - 1).slots(), self._device)
            cache.set_view(CacheView(start, positions[0], positions[0], history))
        return {}

    def _call_model(self, tokens: Tensor, cache: SlotCache, last_rows: int = 0, **arguments: Any) -> Tensor:
        """The logits of at least the `last_rows`, or of all rows if that is 0."""
        arguments[self._cache_argument] = cache
        if self._can_skip_logits:
            arguments["logits_to_keep"] = last_rows
        logits: Tensor = self._model(input_ids=tokens[None], use_cache=True, **arguments).logits[0]
        return logits


def _decoy_length(config: PreTrainedConfig) -> int:
    """A false cache length to report for a tree, so that a model that takes positions from it fails the self-check.

    The length stays within any position table, since on CUDA one index out of range is fatal to the whole process.
    """
    has_table = not getattr(config, "rope_parameters", None)
    return min(1 << 15, context // 2) if has_table and (context := configured_context(config)) else 1 << 15


def _split_into_chains(rows: Sequence[Row], first_slot: int) -> Iterator[Sequence[Row]]:
    """Splits rows into chains, cutting before each row that is not a child of the previous one."""
    cuts = [index for index, row in enumerate(rows) if not index or row.parent != first_slot + index - 1]
    return (rows[start:end] for start, end in pairwise([*cuts, len(rows)]))
