"""Lists the tensors of safetensors files."""

import json
from pathlib import Path
from weakref import WeakKeyDictionary

from safetensors import SafetensorError, safe_open

from forecheck.checkpoints.source import Source, damaged
from forecheck.checkpoints.tensors import Tensor
from forecheck.checkpoints.versions import FileVersions
from forecheck.checkpoints.weights_file import WeightsFile
from forecheck.checkpoints.zero_runs import Extent

MISMATCH_REMEDY = "Check that config.json and the weights belong together."

# A load asks for a model's tensors several times, and the headers are read only once.
_cached: WeakKeyDictionary[Source, list[Tensor]] = WeakKeyDictionary()


def read_weights(source: Source) -> list[Tensor]:
    """Lists the tensors of all the model's shards, which are downloaded if need be."""
    if source not in _cached:
        _cached[source] = [tensor for path in source.weight_files() for tensor in read_header(path, source.versions)]
    return _cached[source]


def read_header(path: Path, versions: FileVersions) -> list[Tensor]:
    with versions.open(path) as stream:
        # The library checks the header against the file. Reading is done here, as it gives no offsets and no bf16.
        try:
            with safe_open(path, "numpy", backend="pread"):
                header_bytes = int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(header_bytes))
        except SafetensorError as cause:
            raise damaged(path, cause) from None
    header.pop("__metadata__", None)
    start = 8 + header_bytes
    extents = [
        Extent(name, start + entry["data_offsets"][0], start + entry["data_offsets"][1], tuple(entry["shape"]))
        for name, entry in header.items()
    ]
    # Token ids and masks may have zeros anywhere. Packed 4-bit weights are stored as U8.
    weights = [each for each in extents if header[each.name]["dtype"].startswith(("F", "BF", "U8"))]
    file = WeightsFile(path, versions, weights)
    return [Tensor(each.name, file, each.start, header[each.name]["dtype"].lower(), each.shape) for each in extents]
