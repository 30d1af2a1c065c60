"""Feeds chosen numbers through single operations of the core."""

import numpy as np

from forecheck import _core
from forecheck.checkpoints.gguf.tensors import codebook

PATHS = _core.kernel_paths()
PREQUANTISED_FORMATS = [name for name, is_converted, *_ in _core.formats() if not is_converted]


def matrix(path, weights_format, values):
    values = np.ascontiguousarray(values, np.float32)
    packed = _core.Matrix(path, weights_format, *values.shape)
    assert packed.fill(0, values.view(np.uint8), "f32")
    return packed


def gguf_matrix(path, weights_format, blocks, columns):
    """A matrix of GGUF's own blocks [rows, row bytes]."""
    packed = _core.Matrix(path, weights_format, len(blocks), columns)
    if weights_format.startswith(("iq1", "iq2", "iq3")):
        packed.set_codebook(codebook(weights_format))
    assert packed.fill(0, blocks, weights_format)
    return packed


def dequantised_rows(path, table, count):
    graph = _core.Graph(path)
    return _core.Program(graph, graph.wanted_rows(graph.embed(table)), _core.ThreadPool(1)).run(chain(range(count)))


def program(path, inputs, operation, threads=2, input_format="f32", cache="f16"):
    """A program in which token i stands for row i of `inputs`."""
    graph = _core.Graph(path, cache)
    out = operation(graph, graph.embed(matrix(path, input_format, inputs)))
    return _core.Program(graph, graph.wanted_rows(out), _core.ThreadPool(threads))


def chain(tokens, sequence=0, start=0):
    """Rows for `Program.run` from slot `start` on, each the child of the slot before it."""
    return [(token, sequence, slot - 1 if slot else None, True) for slot, token in enumerate(tokens, start)]


def apply(path, inputs, operation, **options):
    """The result of `operation(graph, x)` for all the rows of `inputs`, as one sequence."""
    return program(path, inputs, operation, **options).run(chain(range(len(inputs))))
