"""Reads parts of a file on the Hub by HTTP range requests, so that it can be judged before it is downloaded."""

import io
from collections.abc import Iterable
from pathlib import Path

from forecheck.checkpoints import hub
from forecheck.checkpoints.model_names import HubName

# The least that one request asks for. A header without a vocabulary, as in a later shard, fits in it.
_MIN_REQUEST_BYTES = 256 << 10


class RemoteFile:
    """One version of a file on the Hub. Its `label` stands for its path in messages."""

    def __init__(self, name: HubName, commit: str, size: int) -> None:
        self.label, self.size = Path(str(name)), size
        self._name, self._commit = name, commit

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_RangeReader(self), _MIN_REQUEST_BYTES)

    def read(self, start: int, count: int) -> bytes:
        """Up to `count` bytes from `start`. A mirror may ignore the range, and is then read only as far as needed."""
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            http_stream_backoff,
        )

        if (end := min(start + count, self.size)) <= start:
            return b""
        url = hf_hub_url(self._name.repository, str(self._name.choice), revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        try:
            with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
                hf_raise_for_status(reply)
                return _slice(reply.iter_bytes(), 0 if reply.status_code == 206 else start, end - start)
        except Exception as cause:  # The HTTP client's errors share no base with the Hub's own.
            raise hub.download_failure(self._name, cause) from cause


def _slice(pieces: Iterable[bytes], skipped: int, count: int) -> bytes:
    kept = bytearray()
    for piece in pieces:
        kept += piece[skipped:]
        skipped = max(0, skipped - len(piece))
        if len(kept) >= count:
            break
    return bytes(kept[:count])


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
