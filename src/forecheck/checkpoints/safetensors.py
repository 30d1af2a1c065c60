"""Lists the tensors of safetensors files."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from forecheck.checkpoints.source import damaged
from forecheck.checkpoints.tensors import Bytes, Tensor, Tensors
from forecheck.errors import ModelError

_GPT2_MASKS = (".attn.bias", ".attn.masked_bias")
_GPT2_CONV1D = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")
_GEMMA3_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_GEMMA3_TEXT = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


class _Transposed(Tensor):
    """Stored as [inputs, outputs], so every row needs the whole tensor."""

    def chunks(self) -> Iterator[tuple[int, Bytes]]:
        ((_, whole),) = self._read(rows_together=self.rows)
        items = whole.view(f"u{self.row_bytes // self.shape[1]}").reshape(self.shape[::-1])
        yield 0, np.ascontiguousarray(items.T).view(np.uint8)


def read_safetensors(model: str, paths: Iterable[Path], model_type: object) -> Tensors:
    tensors: Iterable[Tensor] = (tensor for path in paths for tensor in _read_header(path))
    if model_type == "gpt2":
        tensors = _gpt2_weights(tensors)
    elif model_type == "gemma3":
        tensors = _gemma3_language_model(tensors)
    return Tensors(model, tensors, "Check that config.json and the weights belong together.")


def _gpt2_weights(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        name = tensor.name.removeprefix("transformer.")
        if name.endswith(_GPT2_CONV1D):
            yield _Transposed(name, tensor.path, tensor.offset, tensor.format, tensor.shape[::-1])
        elif not name.endswith(_GPT2_MASKS):
            yield replace(tensor, name=name)


def _gemma3_language_model(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Releases of transformers differ in where they put `language_model` in a name."""
    for tensor in tensors:
        if not _GEMMA3_VISION.match(tensor.name):
            yield replace(tensor, name=_GEMMA3_TEXT.sub("", tensor.name))


def _read_header(path: Path) -> list[Tensor]:
    # The library checks the header against the file. It gives no offsets, and NumPy no bf16.
    try:
        with path.open("rb") as file, safe_open(path, "numpy"):
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
    except SafetensorError as cause:
        raise damaged(path, cause) from None
    except OSError as cause:
        raise ModelError(f"Cannot read {path}: {cause.strerror or cause}.") from None
    start = 8 + header_bytes
    return [
        Tensor(name, path, start + entry["data_offsets"][0], entry["dtype"].lower(), tuple(entry["shape"]))
        for name, entry in header.items()
        if name != "__metadata__"
    ]
