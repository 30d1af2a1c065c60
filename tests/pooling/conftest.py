import functools

import pytest

from support.pooling import write_pooling_model


@pytest.fixture(scope="session")
def pooling_model(tmp_path_factory):
    return functools.cache(lambda name: write_pooling_model(tmp_path_factory.mktemp(name), name))
