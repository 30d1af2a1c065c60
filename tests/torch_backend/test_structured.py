"""A grammar on the PyTorch backend, with the sampler on the host and on a pretended GPU."""

import json

import jsonschema
import pytest

from forecheck import Engine, OptionError
from support.scripts import fix_costs, ids_of

SCHEMA = {"type": "string", "pattern": "^name [a-z]{5} or [0-9]{3}$"}
OPTIONS = {"json_schema": SCHEMA, "seed": 2, "top_k": 20, "repetition_penalty": 1.1}


def check(engine, reference):
    expected = reference.generate("hello", speculation="off", **OPTIONS)
    for way in ({}, {"speculation": 5}, {"accept": "rejection"}, {"accept": "threshold", "threshold": 1e-9}):
        result = engine.generate("hello", **OPTIONS, **way)
        jsonschema.validate(json.loads(result.text), SCHEMA)
        assert result.stats.accepted_by.keys() >= {"grammar", "model"}
        assert "accept" in way or result.token_ids == expected.token_ids
    with pytest.raises(OptionError, match="logit_bias bans"):
        engine.generate("hello", json_schema=SCHEMA, logit_bias={ids_of("n")[0]: -float("inf")})


def test_on_the_host(tiny, sibling):
    engine = fix_costs(Engine(tiny, sibling, backend="torch", device="cpu", threads=1))
    check(engine, engine)


def test_on_a_device(gpu, tiny, sibling):
    check(
        fix_costs(Engine(tiny, sibling, device="cuda", weights="f32", threads=1)),
        Engine(tiny, None, device="cpu", weights="f32", threads=1),
    )
