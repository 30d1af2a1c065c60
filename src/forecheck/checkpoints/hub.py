"""Single requests to the Hugging Face Hub. Its library is slow to import, and local models do not need it."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from forecheck.checkpoints.names import HubName
from forecheck.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub import HfFileMetadata

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_FOLDER_PREFIX = "models--"


def cached_repositories() -> dict[str, Path]:
    from huggingface_hub import constants

    folders = []
    with suppress(OSError):
        folders = sorted(Path(constants.HF_HUB_CACHE).glob(f"{_FOLDER_PREFIX}*"))
    return {folder.name.removeprefix(_FOLDER_PREFIX).replace("--", "/"): folder for folder in folders}


def cached_spelling(repository: str) -> str:
    """The Hub ignores letter case and its cache does not, so another spelling would download everything again."""
    same = [each for each in cached_repositories() if each.lower() == repository.lower()]
    return repository if repository in same or not same else same[0]


def cached_files(name: HubName) -> dict[str, Path]:
    """Of one revision, by their names in the repository."""
    if re.search(r"--|\.\.|[-.](/|$)|\.git$", name.repository):
        raise ModelError(f"There is no folder {name.repository!r}, and it is no valid Hub id.")
    if folder := cached_repositories().get(name.repository):
        with suppress(OSError, ValueError):
            reference = folder / "refs" / (revision := name.revision or "main")
            return files_under(folder / "snapshots" / (reference.read_text() if reference.is_file() else revision))
    return {}


def earlier_commits(repository: str) -> list[str]:
    """The cached ones that no branch or tag names, the latest first."""
    if folder := cached_repositories().get(repository):
        with suppress(OSError, ValueError):
            named = {path.read_text() for path in files_under(folder / "refs").values()}
            snapshots = sorted(folder.glob("snapshots/*"), key=os.path.getmtime, reverse=True)
            return [each.name for each in snapshots if each.name not in named]
    return []


def files_under(snapshot: Path) -> dict[str, Path]:
    return {path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()}


def download(name: HubName, file: str) -> Path | None:
    """None if the repository has no such file. It runs on this thread, so that Ctrl-C stops it at once."""
    from huggingface_hub import errors, hf_hub_download

    from forecheck.checkpoints.resuming import fetch_blob

    try:
        if file.lower().endswith((".gguf", ".safetensors")) and (metadata := file_metadata(name, file)):
            fetch_blob(name.repository, file, metadata)
        return Path(hf_hub_download(name.repository, file, revision=name.revision))
    except ModelError:
        raise
    except Exception as cause:  # The HTTP client's errors share no base with the Hub's own.
        # A mirror may answer 404 without saying what is missing.
        is_other = isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if _status(_first_failure(cause)) == 404 and not is_other:
            return None
        raise download_failure(name, cause) from cause


def is_reachable(repository: str) -> bool:
    """By one request. A download would try again for half a minute."""
    from huggingface_hub import file_exists

    try:
        return file_exists(repository, "config.json")
    except Exception:
        return False


def file_metadata(name: HubName, file: str) -> "HfFileMetadata | None":
    """None if the Hub does not say. The download then reports any failure."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        return get_hf_file_metadata(hf_hub_url(name.repository, file, revision=name.revision))
    except Exception:
        return None


def list_files(name: HubName) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(name.repository, revision=name.revision)
    except Exception as cause:
        if _status(cause) == 404 and type(cause).__name__ == "HfHubHTTPError":
            message = f"The Hub, or its mirror, lists no files for {name}. Check it, or write a file's whole name."
            raise ModelError(message) from cause
        raise download_failure(name, cause) from cause


def download_failure(name: HubName, error: BaseException) -> ModelError:
    from huggingface_hub import errors

    repository = name.repository
    if unsaved := saving_failure(repository, error):
        return unsaved
    error = _first_failure(error)
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"{repository} is gated. Accept its licence at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repository} has no branch, tag or commit {name.revision or 'main'!r}.")
    if _status(error) in (401, 403, 404):
        return ModelError(
            f"{repository} is no folder, and the Hub has no such model open to you "
            f"(HTTP {_status(error)}). Check the name. For a private model, run `hf auth login`."
        )
    reason = str(error).strip().partition("\n")[0][:160].rstrip(".") or type(error).__name__
    return ModelError(
        f"{repository} is no folder, and downloading it failed ({reason}). "
        "Check the connection and HF_HUB_OFFLINE, or name a local folder."
    )


def saving_failure(repository: str, error: BaseException) -> ModelError | None:
    """None unless this machine's disk is at fault."""
    from huggingface_hub import constants

    if (reason := _disk_fault(error)) is None:
        return None
    variable = "HF_HUB_CACHE" if "HF_HUB_CACHE" in os.environ else "HF_HOME"
    return ModelError(
        f"Cannot save {repository} in {constants.HF_HUB_CACHE}: {reason}. "
        f"Set {variable} to a writable folder with room."
    )


def _disk_fault(error: BaseException) -> str | None:
    if isinstance(error, OSError) and error.filename:
        return error.strerror
    # A failed write names no file, and hf_xet passes the system's error on as text alone.
    for cause in _causes(error):
        for code in _DISK_ERRORS:
            if getattr(cause, "errno", None) == code or f"(os error {code})" in str(cause):
                return os.strerror(code)
    return None


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then each that led to it. A chain may be a ring."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        yield link
        seen.append(link)
        link = link.__cause__ or link.__context__


def _first_failure(error: BaseException) -> BaseException:
    """After a failed request the library tries its cache, and reports that miss instead."""
    from huggingface_hub import errors

    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _status(error: BaseException) -> int | None:
    from huggingface_hub import errors

    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
