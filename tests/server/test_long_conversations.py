"""Conversations that are too long, on every chat API."""

import pytest

from forecheck.server.state.model_names import ModelName
from forecheck.server.state.served_model import ServedModel
from support.servers import serving_engine

MESSAGES = [{"role": ["user", "assistant"][i % 2], "content": f"Message {i}."} for i in range(601)]
GREEDY = {"temperature": 0, "max_tokens": 4}
ROUTES = {
    "/v1/chat/completions": {"messages": MESSAGES, **GREEDY},
    "/v1/messages": {"messages": MESSAGES, **GREEDY},
    "/v1/responses": {"input": MESSAGES, "max_output_tokens": 4},
    "/api/chat": {"messages": MESSAGES, "stream": False, "options": {"num_predict": 4}},
}


@pytest.mark.parametrize("is_default", [False, True])
def test_a_request_or_the_server_asks_and_the_reply_says_how_many_went(engine, is_default):
    with serving_engine([ServedModel.from_engine(engine, ModelName("m"), {"truncate": is_default})]) as server:
        for route, body in ROUTES.items():
            name, yes, no = ("truncation", "auto", "disabled") if "input" in body else ("truncate", True, False)
            for fields, is_cut in [({}, is_default), ({name: yes}, True), ({name: no}, False)]:
                before, reply = server.metric("prompt_tokens_total"), server.http.post(route, json=body | fields)
                assert reply.status_code == (200 if is_cut else 400)
                if is_cut:
                    gone, read = reply.json()["truncated_messages"], server.metric("prompt_tokens_total") - before
                    assert 200 < read == len(engine.encode(MESSAGES[gone:]))
                    assert reply.json().get("truncation", "auto") == "auto"
            stream = server.http.post(route, json=body | {name: yes, "stream": True})
            assert f'"truncated_messages":{gone}' in stream.text
        counted = server.http.post("/tokenize", json={"messages": MESSAGES[:101]}).json()["count"]
        assert counted == len(engine.encode(MESSAGES[:101])) > 512
