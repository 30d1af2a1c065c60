"""Reads parts of a file on a server by HTTP range requests, so that it can be judged before it is downloaded."""

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from forecheck.checkpoints import hub
from forecheck.checkpoints.model_names import HubName

# The least that one request asks for. A header without a vocabulary, as in a later shard, fits in it.
_MIN_REQUEST_BYTES = 256 << 10


class RemoteFile:
    """One version of a file on a server. Its `label` stands for its path in messages."""

    def __init__(self, label: str, size: int, read_range: Callable[[int, int], bytes]) -> None:
        """`read_range` takes the first byte and the one after the last."""
        self.label, self.size, self._read_range = Path(label), size, read_range

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_RangeReader(self), _MIN_REQUEST_BYTES)

    def read(self, start: int, count: int) -> bytes:
        """Up to `count` bytes from `start`."""
        return self._read_range(start, end) if (end := min(start + count, self.size)) > start else b""


def hub_file(name: HubName, commit: str, size: int) -> RemoteFile:
    return RemoteFile(str(name), size, partial(_read_from_hub, name, commit))


def _read_from_hub(name: HubName, commit: str, start: int, end: int) -> bytes:
    """A mirror may ignore the range, and is then read only as far as needed."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
        http_stream_backoff,
    )

    url = hf_hub_url(name.repository, str(name.choice), revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    try:
        with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
            hf_raise_for_status(reply)
            first = start if reply.status_code == 206 else 0
            return b"".join(bytes_between(reply.iter_bytes(), start - first, end - first))
    except Exception as cause:  # The HTTP client's errors share no base with the Hub's own.
        raise hub.download_failure(name, cause) from cause


def bytes_between(pieces: Iterable[bytes], start: int, end: int) -> Iterator[bytes]:
    """Yields a stream's bytes from `start` to `end`, and stops reading at the first piece that passes `end`."""
    position = 0
    for piece in pieces:
        if wanted := piece[max(0, start - position) : end - position]:
            yield wanted
        if (position := position + len(piece)) > end:
            return


class _RangeReader(io.RawIOBase):
    """Reads a remote file from its start, with one request for each read."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._file.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
