"""The sampling settings that come with a model, and the refusal of samplers that Forecheck lacks."""

import os
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from forecheck.errors import ModelError

_SKIP_VARIABLE = "FORECHECK_SKIP_SAMPLERS"


class StoredSampling(NamedTuple):
    defaults: dict[str, Any]  # under the names of the engine's options
    unsupported: dict[str, Any]  # the stored keys that ask for a sampler that Forecheck lacks, with their values


def active_settings(stored: Mapping[str, Any], neutral: Mapping[str, Collection[Any]]) -> dict[str, Any]:
    """The stored keys that `neutral` lists, unless their value is null or one of those that turn them off."""
    return {key: stored[key] for key, off in neutral.items() if stored.get(key) not in (None, *off)}


def refuse_unsupported(model: str, unsupported: Mapping[str, Any]) -> None:
    """Raises unless the user has named each unsupported sampler as one to skip, since skipping changes the output."""
    skipped = os.environ.get(_SKIP_VARIABLE, "").replace(",", " ").split()
    if refused := [f"{key} to {reprlib.repr(value)}" for key, value in unsupported.items() if key not in skipped]:
        raise ModelError(
            f"{model} sets {' and '.join(refused)}, which Forecheck's sampling does not support. To run the model "
            f"without that, set {_SKIP_VARIABLE}={','.join(unsupported)} in the environment."
        )
