import functools

import pytest

from forecheck import Engine
from support.models import byte_tokenizer, edited_copy, write_tiny
from support.scripts import ToyModel, fix_costs, toy_engine
from support.structures import QWEN_STYLE, with_tags

PADDED_SIZE = 300


@pytest.fixture(scope="session")
def folder_with(tmp_path_factory):
    """Makes the folder of a random model with a padded vocabulary, given a template and a kind of tag tokens."""
    padded = write_tiny(tmp_path_factory.mktemp("padded"), vocab_size=PADDED_SIZE, max_position_embeddings=4096)

    @functools.cache
    def folder(template=QWEN_STYLE, kind="added", make=byte_tokenizer):
        copy = edited_copy(padded, tmp_path_factory.mktemp(kind), "tokenizer_config.json", chat_template=template)
        with_tags(kind, make, template).save(str(copy / "tokenizer.json"))
        return copy

    return folder


class ScriptedModel(ToyModel):
    """A model that tries to write `text` and end, in the longest tokens allowed. Off the text it has no preference.

    No token that it chooses spans a NUL in the text, so a test can make it spell a tag in ordinary tokens.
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
def scripted_stream(folder_with):
    """Streams the answer of a model that tries to write a given text."""

    @functools.cache
    def load(*model):
        scripted = ScriptedModel()
        engine = fix_costs(toy_engine([folder_with(*model)], scripted))
        scripted.pieces = [engine.token_bytes(token) for token in range(PADDED_SIZE)]
        return engine, scripted

    def stream(text, prompt, *model, **options):
        engine, scripted = load(*model)
        engine.clear_cache()
        scripted.start, scripted.text = len(engine.encode(prompt, **options)), text.encode()
        return list(engine.stream(prompt, **{"temperature": 0, "max_tokens": 300} | options))

    return stream


@pytest.fixture(scope="session")
def padded_engine(folder_with, sibling):
    """An engine whose target has a padded vocabulary, which is larger than its draft's."""
    return Engine(folder_with(), sibling)
