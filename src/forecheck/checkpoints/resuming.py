"""Downloads a large file into the Hub's cache so that it can resume. The Hub's library starts again from nothing."""

import hashlib
import re
from pathlib import Path

from huggingface_hub import HfFileMetadata, constants, hf_hub_url
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

from forecheck.errors import ModelError


def fetch_blob(repository: str, file: str, metadata: HfFileMetadata) -> None:
    """Puts the content where `hf_hub_download` looks for it, if its checksum is known. That call does the rest."""
    checksum, size = metadata.etag or "", metadata.size or 0
    if not (re.fullmatch("[0-9a-f]{64}", checksum) and 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE):
        return
    cache, folder = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=repository, repo_type="model")
    blob, lock = cache / folder / "blobs" / checksum, cache / ".locks" / folder / f"{checksum}.lock"
    partial = blob.with_suffix(".incomplete")
    for path in (blob, lock):
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if blob.exists():
            return
        url = hf_hub_url(repository, file, revision=metadata.commit_hash)
        was_begun = partial.exists()
        # What an earlier try left may be wrong, as after a loss of power, and is then worth one more.
        if not (_complete(url, file, partial, size) or (was_begun and _complete(url, file, partial, size))):
            raise ModelError(f"{file} of {repository} does not match its checksum after downloading. Try again.")
        partial.rename(blob)


def _complete(url: str, name: str, partial: Path, size: int) -> bool:
    """Whether the whole has the checksum that is its name. If not, it is deleted."""
    with partial.open("a+b") as file:
        if (done := file.tell()) < size:
            headers = build_hf_headers()
            http_get(url, file, resume_size=done, headers=headers, expected_size=size, displayed_filename=name)
        file.seek(0)
        is_sound = hashlib.file_digest(file, "sha256").hexdigest() == partial.stem
    if not is_sound:
        partial.unlink()
    return is_sound
