"""Decoding text files: encodings, byte-order marks and line endings."""

import io

import pytest

from forecheck import PromptError
from forecheck.files import decode_stream, decode_text, read_text, read_verbatim

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("text", ["", "a", "ab", "Ā\n한국어 🙂", "+/v8"])
def test_every_mark_and_none(text):
    saved = [text.encode(), *(("\ufeff" + text).encode(encoding) for encoding in ENCODINGS)]
    assert [decode_text(data, "f") for data in saved] == [text] * len(saved)
    assert [decode_stream(io.BufferedReader(io.BytesIO(data))).read() for data in saved] == [text] * len(saved)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_bad_character_is_placed(encoding):
    with pytest.raises(PromptError, match=f"f, line 3, is not valid {encoding.upper()}"):
        decode_text("\ufeffa\n\n\udc00\nb".encode(encoding, "surrogatepass"), "f")


@pytest.mark.parametrize("data", [b"\x89PNG\r\n", b"\0\0\0 ftypisom", b"PK\3\4\x14\0\xb2", "café".encode("cp1252")])
def test_a_file_that_does_not_open_is_named_with_the_cause(tmp_path, data):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(PromptError, match=f"{tmp_path}/f, line 1, is not valid UTF-"):
        read_text(tmp_path / "f")


def test_line_endings_are_kept_only_on_request(tmp_path):
    (tmp_path / "f").write_bytes("a\r\nb\rc\n".encode("utf-16"))
    assert (read_text(tmp_path / "f"), read_verbatim(tmp_path / "f")) == ("a\nb\nc\n", "a\r\nb\rc\n")
