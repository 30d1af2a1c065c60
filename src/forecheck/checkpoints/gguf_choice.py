"""Chooses among a repository's GGUF files, which hold one model at several sizes, by their names alone."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from forecheck.checkpoints.names import is_gguf_name

# How the names of heads' files begin, the best kind first.
HEAD_PREFIXES = ("mtp-", "dspark-", "dflash-", "eagle3-")
# The usual trade of size for quality first, then its neighbours, and last the types that are slow or lose much.
_BY_DEFAULT = ["Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_K", "MXFP4", "Q4_0", "IQ4_XS", "IQ4_NL"]
_BY_DEFAULT += ["Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "BF16", "F16", "Q3_K_M"]
_SHARD = re.compile(r"(.*)-\d{5}(-of-(00\d{3})\.gguf)")


def model_files(files: Iterable[str]) -> list[str]:
    """The default first. It leaves out vision encoders, calibration data and all shards but the first."""
    others = r"mmproj|imatrix(_[a-z]+)?\.gguf|-(?!00001)\d{5}-of-"
    return sorted((file for file in files if is_gguf_name(file) and not re.search(others, file)), key=_rank)


def matching(files: Iterable[str], choice: str | None) -> list[str]:
    """The models that a `HubName.choice` may mean, in any letter case, the likeliest first."""
    if choice and is_gguf_name(choice):
        return sorted((file for file in files if file.lower() == choice.lower()), key=choice.__ne__)
    return [file for file in model_files(files) if not choice or _has(file, choice)]


def shards_of(file: str) -> list[str]:
    """All of them, given any."""
    split = _SHARD.fullmatch(file)
    return [f"{split[1]}-{number:05}{split[2]}" for number in range(1, int(split[3]) + 1)] if split else [file]


def is_head(file: str) -> bool:
    return PurePosixPath(file).name.lower().startswith(HEAD_PREFIXES)


def advice(prefix: str, files: Iterable[str]) -> str | None:
    if not (models := model_files(files)):
        return None
    first, *others = models
    listed = ", ".join(others[:8]) + (", ..." if others[8:] else "")
    return f"Name one, such as {prefix}{first}" + (f" (there is also {listed})." if others else ".")


def _has(file: str, tag: str) -> bool:
    """As a whole word, since F16 is not BF16, nor Q6_K Q6_K_L. A folder must begin the name."""
    pattern = f"^{re.escape(tag)}" if tag.endswith("/") else f"(^|[-_./]){re.escape(tag)}[-./]"
    return bool(re.search(pattern, file, re.IGNORECASE))


def _rank(file: str) -> tuple[bool, int, int, str]:
    place = next((index for index, tag in enumerate(_BY_DEFAULT) if _has(file, tag)), len(_BY_DEFAULT))
    return is_head(file), place, len(file), file
