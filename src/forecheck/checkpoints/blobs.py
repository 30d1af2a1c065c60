"""Downloads a file into the Hub's cache. The Hub's library neither checks checksums nor resumes an earlier try."""

import functools
import hashlib
import logging
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfFileMetadata, constants, hf_hub_url
from huggingface_hub.file_download import http_get, xet_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from forecheck.checkpoints import progress
from forecheck.checkpoints.hub import repository_folder
from forecheck.checkpoints.model_names import HubName
from forecheck.errors import ModelError

_log = logging.getLogger("forecheck")


def has_checksum(metadata: HfFileMetadata) -> bool:
    """Whether the ETag is a hash of the content. That is always so on the Hub, but not on every mirror."""
    is_hash = re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", metadata.etag or "")
    return bool(is_hash and re.fullmatch("[0-9a-f]{40}", metadata.commit_hash or ""))


def fetch_blob(repository: str, file: str, metadata: HfFileMetadata, should_recheck: Callable[[Path], bool]) -> None:
    """Puts checked content where `hf_hub_download` looks for it. That call then links it into the snapshot.

    A blob that is already there is checked only if `should_recheck` says so.
    """
    checksum, folder = str(metadata.etag), repository_folder(repository)
    blob, lock = folder / "blobs" / checksum, folder.parent / ".locks" / folder.name / f"{checksum}.lock"
    if blob.exists() and (not should_recheck(blob) or _matches_checksum(blob, checksum)):
        return
    is_repair, partial = blob.exists(), blob.with_suffix(".incomplete")
    if is_repair:
        _log.warning("The cached %s of %s does not match its checksum, so it is downloaded again.", file, repository)
    for path in (blob, lock):
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if blob.exists() and not is_repair:
            return
        # A resumed partial file may be corrupt, as after a power loss, so a mismatch then earns one fresh download.
        for _ in range(2 if partial.exists() else 1):
            _download_rest(hf_hub_url(repository, file, revision=metadata.commit_hash), file, partial, metadata)
            if _matches_checksum(partial, checksum):
                partial.replace(blob)
                return
            partial.unlink()
    raise ModelError(f"{file} of {repository} does not match its checksum after downloading. Try again.")


def record_commit(name: HubName, commit: str) -> None:
    """Records the commit that a branch or tag points to, so that its files can be found in the cache offline."""
    reference = repository_folder(name.repository) / "refs" / (revision := name.revision or "main")
    if revision != commit and not (reference.is_file() and reference.read_text() == commit):
        reference.parent.mkdir(parents=True, exist_ok=True)
        unfinished = reference.with_name(f"{uuid.uuid4().hex}.tmp")
        unfinished.write_text(commit)
        unfinished.replace(reference)


def _download_rest(url: str, name: str, partial: Path, metadata: HfFileMetadata) -> None:
    size, headers = metadata.size, build_hf_headers()
    bar: Any = functools.partial(tqdm, disable=True) if progress.has_callback() else None
    shared: dict[str, Any] = {"headers": headers, "expected_size": size, "displayed_filename": name, "tqdm_class": bar}
    if (size or 0) > constants.MAX_HTTP_DOWNLOAD_SIZE and (xet := metadata.xet_file_data):
        # The Hub serves so large a file only by its Xet protocol, which cannot resume.
        partial.unlink(missing_ok=True)
        progress.report(name, 0, size or 0)
        xet_get(incomplete_path=partial, xet_file_data=xet, **shared)
        progress.report(name, size or 0, size or 0)
        return
    if size is None:
        partial.unlink(missing_ok=True)
    with progress.PartialFile(partial, name, size or 0) as file:
        progress.report(name, file.tell(), size or 0)
        if size is None or file.tell() < size:
            http_get(url, file, resume_size=file.tell(), **shared)


def _matches_checksum(path: Path, checksum: str) -> bool:
    """Compares with the SHA-256 of a large file, or with a small file's Git hash or, for some mirrors, plain SHA-1."""
    git_header = b"blob %d\0" % path.stat().st_size
    for digest in [hashlib.sha256()] if len(checksum) == 64 else [hashlib.sha1(git_header), hashlib.sha1()]:
        with path.open("rb") as file:
            if hashlib.file_digest(file, digest.copy).hexdigest() == checksum:
                return True
    return False
