"""Each format and each converted file gives its recorded bits. This needs no PyTorch, so it runs on any system."""

import zlib
from pathlib import Path

import pytest

from forecheck import Engine
from forecheck.bench.fingerprint import fingerprint
from forecheck.models.weights import FORMATS
from support.block_layouts import F16_OFFSETS, block_sizes
from support.checksums import check, raw_bytes, uniform
from support.numbers import rounds_by_quads
from support.operations import PATHS, PREQUANTISED_FORMATS, apply, gguf_matrix, matrix

HERE = Path(__file__).parent
CONVERTED = sorted(path.stem for path in (HERE.parent / "converted").glob("*.gguf"))

pytestmark = pytest.mark.parametrize("path", PATHS)


@pytest.mark.parametrize("name", [*FORMATS, *PREQUANTISED_FORMATS])
def test_a_format(path, name):
    if name in FORMATS:
        weights = matrix(path, name, uniform(name, 40, 512))
    else:
        block_columns, block_bytes = block_sizes(name)
        # With their top bits clear, f16 scales and exponents are finite wherever they lie.
        blocks = raw_bytes(name, 40, 512 // block_columns, block_bytes)
        for start in F16_OFFSETS.get(name, [0]):
            blocks[..., start + 1] &= 0xBF
        blocks[..., {"mxfp4": slice(1), "nvfp4": slice(4), "iq1_m": slice(55, 56)}.get(name, slice(0))] &= 0x3F
        weights = gguf_matrix(path, name, blocks.reshape(40, -1), 512)
    inputs = uniform("inputs", 19, 512) * uniform("scales", 19, 512)
    product, *smaller = (
        apply(path, inputs[:rows], lambda graph, x: graph.linear(x, weights)) for rows in (19, 7, 2, 1)
    )
    check(f"{name} by quads" if rounds_by_quads(path, name) else name, f"{zlib.crc32(product.tobytes()):08x}")
    # Small batches take other code: each size of tile has its own, and reads the weights as they are packed.
    assert all(each.tobytes() == product[: len(each)].tobytes() for each in smaller)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_file(monkeypatch, path, name):
    monkeypatch.setenv("FORECHECK_ISA", path)
    check(f"{name}.gguf", fingerprint(Engine(HERE.parent / "converted" / f"{name}.gguf", None, threads=1)))
