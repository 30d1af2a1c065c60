"""Reads text as people save it."""

import codecs
from pathlib import Path

from forecheck.errors import ForecheckError, PromptError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_ENCODINGS_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode_text(data: bytes, name: str, error: type[ForecheckError] = PromptError) -> str:
    """Decodes UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Every line ending becomes a line feed."""
    encoding = next((found for mark, found in _ENCODINGS_BY_MARK.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as cause:
        line = data[: cause.start].decode(encoding, "replace").count("\n") + 1
        raise error(f"{name}, line {line}, is not valid {encoding.upper()}. Save it as UTF-8.") from None
    if "\0" in text:
        raise error(f"{name} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, error: type[ForecheckError] = PromptError) -> str:
    try:
        data = path.read_bytes()
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from None
    return decode_text(data, str(path), error)
