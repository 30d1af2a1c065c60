"""Single requests to the Hugging Face Hub. Its library is slow to import, and local models do not need it."""

import re
from pathlib import Path

from forecheck.errors import ModelError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def cached_file(repository: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repository, file)
    except ValueError as cause:
        raise ModelError(f"There is no folder {repository!r}, and it is no valid Hub id.") from cause
    return Path(found) if isinstance(found, str) else None


def download(repository: str, file: str, revision: str | None = None) -> Path | None:
    """None if the repository has no such file. It runs on this thread, so that Ctrl-C stops it at once."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as cause:  # The HTTP client's errors share no base with the Hub's own.
        # A mirror may answer 404 without saying what is missing.
        if _status(_first_failure(cause)) == 404 and not isinstance(cause, errors.RepositoryNotFoundError):
            return None
        raise download_failure(repository, cause) from cause


def list_files(repository: str) -> list[str]:
    """For a hint in an error message, so a failure gives an empty list."""
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository)
    except Exception:
        return []


def download_failure(repository: str, error: BaseException) -> ModelError:
    from huggingface_hub import errors

    error = _first_failure(error)
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"{repository} is gated. Accept its licence at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if _status(error) in (401, 403, 404):
        return ModelError(
            f"{repository} is no folder, and the Hub has no such model open to you "
            f"(HTTP {_status(error)}). Check the name. For a private model, run `hf auth login`."
        )
    if isinstance(error, OSError) and error.filename:
        return ModelError(f"Cannot save {repository}: {error.strerror}. Set HF_HOME to a writable folder with room.")
    reason = str(error).strip().partition("\n")[0][:160].rstrip(".") or type(error).__name__
    return ModelError(
        f"{repository} is no folder, and downloading it failed ({reason}). "
        "Check the connection and HF_HUB_OFFLINE, or name a local folder."
    )


def _first_failure(error: BaseException) -> BaseException:
    """After a failed request the library tries its cache, and reports that miss instead."""
    from huggingface_hub import errors

    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _status(error: BaseException) -> int | None:
    from huggingface_hub import errors

    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
