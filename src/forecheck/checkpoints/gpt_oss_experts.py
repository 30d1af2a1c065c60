"""Splits gpt-oss's stacked experts, whose gate and up rows are interleaved, stored as MXFP4 or transposed floats."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from forecheck.checkpoints.source import damaged
from forecheck.checkpoints.tensors import MAX_EXPERTS, Indivisible, Tensor, Transposed
from forecheck.checkpoints.weights_file import Bytes

_NAME = re.compile(r"(.+\.experts)\.(down|gate_up)_proj(|_bias|_blocks|_scales)")


class _RawBytes(Tensor):
    @property
    def row_bytes(self) -> int:
        return self.shape[-1]


@dataclass(frozen=True)
class _Derived(Indivisible):
    source: Tensor

    @property
    def decodable(self) -> bool:
        return True


class _GateOrUp(_Derived):
    """One half of an interleaved gate_up_proj: the even rows for gate_proj, or the odd rows for up_proj."""

    def chunks(self) -> Iterator[tuple[int, Bytes]]:
        outputs = _read_all(self.source).reshape(self.shape[0], 2, -1)[:, int(".up_proj." in self.name)]
        yield 0, np.ascontiguousarray(outputs).reshape(self.rows, -1)


@dataclass(frozen=True)
class _Mxfp4(_Derived):
    """Repacks MXFP4 as GGUF blocks: an exponent, then bytes that pair columns i and i + 16 instead of adjacent ones."""

    exponents: Tensor

    def chunks(self) -> Iterator[tuple[int, Bytes]]:
        codes = _read_all(self.source).reshape(-1, 2, 8)  # [blocks, halves, pairs of columns]
        blocks = np.empty((len(codes), 17), np.uint8)
        blocks[:, 0] = _read_all(self.exponents).ravel()
        blocks[:, 1::2] = codes[:, 0] & 15 | codes[:, 1] << 4
        blocks[:, 2::2] = codes[:, 0] >> 4 | codes[:, 1] & 0xF0
        yield 0, blocks.reshape(self.rows, -1)


def split_experts(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    by_name = {tensor.name: tensor for tensor in tensors}
    for tensor in by_name.values():
        if not (found := _NAME.fullmatch(tensor.name)):
            yield tensor
            continue
        for index, whole in enumerate(_expert_slices(tensor, found[3], by_name)):
            name = f"{found[1]}.{index}.{{}}_proj.{'bias' if found[3] == '_bias' else 'weight'}"
            if found[2] == "down":
                yield replace(whole, name=name.format("down"))
                continue
            if whole.shape[0] % 2:
                raise damaged(tensor.path, f"{tensor.name} has the shape {tensor.shape}")
            shape = (whole.shape[0] // 2, *whole.shape[1:])
            for part in ("gate", "up"):
                yield _GateOrUp(name.format(part), whole.file, whole.offset, whole.format, shape, whole)


def _expert_slices(tensor: Tensor, kind: str, by_name: dict[str, Tensor]) -> list[Tensor]:
    name, file, shape = tensor.name, tensor.file, tensor.shape
    if kind == "_scales":
        return []
    is_known = tensor.format == "u8" if kind == "_blocks" else tensor.decodable
    if not is_known or len(shape) != {"_bias": 2, "": 3, "_blocks": 4}[kind] or shape[0] > MAX_EXPERTS:
        raise damaged(file.path, f"{name} is {tensor.format} of the shape {shape}")
    experts = range(shape[0])
    if kind != "_blocks":
        stored = tensor if kind else Transposed(name, file, tensor.offset, tensor.format, shape)
        return [stored.slice_at(name, index, *shape[:0:-1]) for index in experts]
    scales = by_name.get(name.removesuffix(kind) + "_scales")
    if not scales or scales.format != "u8" or (*scales.shape, 16) != shape:
        raise damaged(file.path, f"{name} has no scales of its shape")
    codes, exponents = (_RawBytes(name, each.file, each.offset, "u8", each.shape) for each in (tensor, scales))
    _, rows, blocks, _ = shape
    return [
        _Mxfp4(
            name,
            file,
            tensor.offset,
            "mxfp4",
            (rows, 32 * blocks),
            codes.slice_at(name, i, rows, 16 * blocks),
            exponents.slice_at(name, i, rows, blocks),
        )
        for i in experts
    ]


def _read_all(tensor: Tensor) -> Bytes:
    return np.concatenate([rows.copy() for _, rows in tensor.chunks()])
