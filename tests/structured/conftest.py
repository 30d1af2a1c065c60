import functools

import pytest

from forecheck import Engine
from support.models import byte_tokenizer, edited_copy, write_tiny
from support.scripts import ToyModel, toy_engine
from support.structures import QWEN_STYLE, with_tags

PADDED_SIZE = 300


@pytest.fixture(scope="session")
def folder_with(tmp_path_factory):
    """A random model with a padded vocabulary, and this template and kind of tags."""
    padded = write_tiny(tmp_path_factory.mktemp("padded"), vocab_size=PADDED_SIZE, max_position_embeddings=4096)

    @functools.cache
    def folder(template=QWEN_STYLE, kind="added", make=byte_tokenizer):
        copy = edited_copy(padded, tmp_path_factory.mktemp(kind), "tokenizer_config.json", chat_template=template)
        with_tags(kind, make, template).save(str(copy / "tokenizer.json"))
        return copy

    return folder


class Speaker(ToyModel):
    """It means to say `text` and end, in the longest tokens that it is allowed. Once off the text it has no opinion.

    No token of its choice spans a NUL in the text, so that it can spell a tag in ordinary tokens.
    """

    vocab_size = PADDED_SIZE

    def __init__(self):
        super().__init__(self._predict)
        self.pieces, self.start, self.text = [], 0, b""

    def _predict(self, history):
        said = b"".join(self.pieces[token] for token in history[self.start :])
        if not self.text.replace(b"\0", b"").startswith(said):
            return {0: 1.0}
        end = len(said)
        while len(self.text[:end].replace(b"\0", b"")) < len(said):
            end += 1
        rest = self.text[end:].lstrip(b"\0") + b"<|end|>"
        return {i: len(piece) / 100 for i, piece in enumerate(self.pieces) if piece and rest.startswith(piece)}


@pytest.fixture(scope="session")
def speaking(folder_with):
    """Streams the answer of a model that means to say a text."""

    @functools.cache
    def load(*model):
        speaker = Speaker()
        engine = toy_engine([folder_with(*model)], speaker)
        speaker.pieces = [engine.token_bytes(token) for token in range(PADDED_SIZE)]
        return engine, speaker

    def stream(text, prompt, *model, **options):
        engine, speaker = load(*model)
        engine.clear_cache()
        speaker.start, speaker.text = len(engine.encode(prompt, **options)), text.encode()
        return list(engine.stream(prompt, **{"temperature": 0, "max_tokens": 300} | options))

    return stream


@pytest.fixture(scope="session")
def roomy_engine(folder_with, sibling):
    """Its draft's vocabulary is smaller than its own."""
    return Engine(folder_with(), sibling)
