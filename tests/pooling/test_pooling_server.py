"""The embedding and rerank routes, through OpenAI's and Ollama's clients."""

import json

import numpy as np
import pytest

from forecheck import Engine
from forecheck.server import limits
from support.pooling import TEXTS
from support.servers import serving, wait_until

SHORT = TEXTS[:3]


@pytest.fixture(scope="module")
def server(pooling_model, tiny):
    models = {"embedder": pooling_model("bert"), "reranker": pooling_model("bert-reranker"), "chat": tiny}
    flags = [word for name, folder in models.items() for word in ("-m", folder, "--name", name)]
    with serving(*flags, "--context", 64, "--draft", "none", "--log", "-") as server:
        yield server


@pytest.fixture(scope="module")
def embedder(pooling_model):
    return Engine(pooling_model("bert"), context=64)


def same_bits(found, expected):
    return np.array(found, np.float32).tobytes() == expected.tobytes()


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 5}], ids=str)
def test_openais_client_gets_the_librarys_vectors(server, embedder, options):
    """Without a format, the client asks for base64. Its own strict types do not allow for that."""
    client = server.client.with_options(_extra_kwargs={"_strict_response_validation": "encoding_format" in options})
    reply = client.embeddings.create(model="embedder", input=SHORT, **options)
    expected = embedder.embed(SHORT, dimensions=options.get("dimensions"))
    assert same_bits([each.embedding for each in reply.data], expected.vectors)
    assert ([each.index for each in reply.data], reply.usage.total_tokens) == ([0, 1, 2], expected.prompt_tokens)


def test_ollamas_client_gets_unit_vectors_cut_to_fit(server, embedder):
    reply, expected = server.ollama.embed("embedder", TEXTS * 20), embedder.embed(TEXTS * 20, truncate=True)
    assert same_bits(reply.embeddings, expected.vectors)
    assert reply.prompt_eval_count == expected.prompt_tokens
    assert same_bits(server.ollama.embeddings("embedder", "a").embedding, embedder.embed("a").vectors)
    assert server.ollama.embed("embedder", "").embeddings == server.ollama.embeddings("embedder", "").embedding == []
    shown = server.ollama.show("embedder")
    assert (shown.capabilities, shown.modelinfo["bert.embedding_length"]) == (["embedding"], 32)


def test_reranking_gives_the_librarys_order(server, pooling_model):
    body = {"model": "reranker", "query": "old cat", "documents": ["a", {"text": "hello"}, "low"], "top_n": 2}
    reply = server.http.post("/v1/rerank", json=body).json()
    expected = Engine(pooling_model("bert-reranker")).rerank("old cat", ["a", "hello", "low"])
    assert reply["results"] == [
        {"index": each.index, "relevance_score": each.score, "document": {"text": each.document}}
        for each in expected[:2]
    ]
    assert reply["usage"]["total_tokens"] == sum(each.prompt_tokens for each in expected)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {"input": TEXTS}, "Text 3 has at least"),
        ("/api/embed", {"input": TEXTS, "truncate": False}, "Text 3 has at least"),
        ("/api/embeddings", {"prompt": TEXTS[3]}, "Text 0 has at least"),
        ("/v1/embeddings", {"input": [[5, 6]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": []}, "empty list"),
        ("/v1/embeddings", {"input": ["a", None]}, "Text 1 must be a string"),
        ("/v1/embeddings", {"input": "a", "dimensions": 33}, "from 1 to 32"),
        ("/v1/embeddings", {"input": ["a"] * (limits.TEXTS + 1)}, "Send them in parts"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, "chat does not support embeddings"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "does not support reranking"),
        ("/api/chat", {"messages": [{"role": "user", "content": "a"}]}, "It is for embeddings, at /v1/embeddings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_with_its_cause(server, path, body, cause):
    reply = server.http.post(path, json={"model": "embedder", **body})
    assert (reply.status_code, cause in reply.text) == (400, True), reply.text


def test_tokens_are_logged_and_counted_under_the_models_name(server):
    before = server.metric("prompt_tokens_total", model="embedder")
    server.http.post("/v1/embeddings", json={"model": "embedder", "input": "a " * 41})
    assert server.metric("prompt_tokens_total", model="embedder") == before + 43
    lines = wait_until(lambda: [line for line in server.log().splitlines() if '"prompt_tokens": 43' in line])
    assert json.loads(lines[0])["route"] == "/v1/embeddings"


def test_a_chat_is_answered_while_a_large_batch_runs_and_leaving_cancels_the_batch(server):
    before = server.metric("prompt_tokens_total", model="embedder")
    with server.connect("/v1/embeddings", {"model": "embedder", "input": ["a " * 60] * limits.TEXTS}):
        wait_until(lambda: server.metric("queue_length"))
        server.client.completions.create(model="chat", prompt="hello", max_tokens=3)
    wait_until(lambda: server.metric("requests_total", status="499"))
    assert server.metric("prompt_tokens_total", model="embedder") == before
