import functools

import pytest

from forecheck.sampling.host import HostSampler
from support.heads import Pair


@pytest.fixture(scope="session")
def pair_of(tmp_path_factory):
    return functools.cache(lambda name: Pair(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def proposed(monkeypatch):
    """Records each node that a head expands: the text's length, the draft tokens down to the node, and the logits."""
    expanded, real = [], HostSampler._proposal

    def proposal(sampler, logits, row_input):
        expanded.append((row_input.position - len(row_input.path), list(row_input.path), logits.copy()))
        return real(sampler, logits, row_input)

    monkeypatch.setattr(HostSampler, "_proposal", proposal)
    return expanded
