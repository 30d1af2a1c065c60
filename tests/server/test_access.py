"""The API key, and what pages in a browser may do."""

import openai
import pytest
from fastapi import Depends, FastAPI, Response
from fastapi.testclient import TestClient

from forecheck.server.access_control import AccessControl
from forecheck.server.app import create_app
from forecheck.server.errors import ApiError
from forecheck.server.state.catalog import NamedCatalog
from forecheck.server.state.model_names import ModelName
from forecheck.server.state.served_model import ServedModel
from support.commands import forecheck
from support.servers import app_of, serving, serving_engine

BODY = {"prompt": "hi", "max_tokens": 1}
GUARDED = [("POST", f"/v1/{route}") for route in ("chat/completions", "completions", "responses")]
GUARDED += [("GET", path) for path in ("/v1/models", "/v1/models/any", "/metrics")]


@pytest.mark.parametrize(
    "given", [{"api_key": "s3cret", "FORECHECK_API_KEY": "other"}, {"FORECHECK_API_KEY": "a,b s3cret"}]
)
def test_a_key_guards_all_but_health_and_the_page(tiny, given):
    with serving("--model", tiny, "--draft", "none", **given) as server:
        assert server.client.completions.create(model="any", **BODY).usage.completion_tokens == 1
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="other").models.list()
        del server.http.headers["Authorization"]
        for method, path in GUARDED:
            for key in [b"", b"Bearer", b"Bearer s3cre", b"Bearer s3cret1", b"Basic s3cret", b"Bearer \xff"]:
                reply = server.http.request(method, path, json=BODY, headers={"Authorization": key} if key else {})
                assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
        assert server.http.get("/metrics", headers={"X-Api-Key": "s3cret"}).status_code == 200
        assert [server.http.get(path).status_code for path in ("/health", "/")] == [200, 200]
        assert "s3cret" not in server.log()


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("https://site.example", "127.0.0.1:8000", 403),
        ("http://localhost.site.example", "127.0.0.1:8000", 403),
        ("http://192.168.1.9:3000", "127.0.0.1:8000", 403),
        ("null", "127.0.0.1:8000", 403),
        ("http://rebound.example:8000", "rebound.example:8000", 403),
        ("http://127.0.0.1:8000", "127.0.0.1:8000", 200),
        ("http://localhost:8000", "localhost:8000", 200),
        ("http://[::1]:8000", "[::1]:8000", 200),
        ("vscode-webview://editor", "127.0.0.1:8000", 200),
        (None, "host.docker.internal:8000", 200),
    ],
)
def test_without_a_key_no_foreign_page_can_post(server, origin, host, status):
    headers = {"Host": host, "Content-Type": "text/plain"} | ({"Origin": origin} if origin else {})
    reply = server.http.post("/v1/completions", json=BODY, headers=headers)
    assert reply.status_code == status
    assert ("access-control-allow-origin" in reply.headers) == (status == 200 and origin is not None)


@pytest.mark.parametrize("api_key", [None, "s3cret"])
def test_local_pages_and_desktop_apps_may_call_by_default(engine, api_key):
    local = ["http://localhost", "https://127.0.0.1:3000", "http://0.0.0.0:80", "app://obsidian.md", "file://"]
    local += ["tauri://localhost", "vscode-file://vscode-app"]
    others = ["null", "https://site.example", "http://localhost.site.example", "http://127.0.0.1:80.site.example"]
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, content-type"}
    with serving_engine(engine, api_key=api_key) as server:
        for origin in local + others:
            preflight = server.http.options("/api/chat", headers={"Origin": origin, "Authorization": ""} | asking)
            reply = server.http.post("/v1/completions", json=BODY, headers={"Origin": origin})
            allowed = {each.headers.get("access-control-allow-origin") for each in (preflight, reply)}
            assert (preflight.is_success, allowed) == ((True, {origin}) if origin in local else (False, {None}))
            assert reply.is_success == (origin in local or bool(api_key))


@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")
def test_only_health_and_the_page_answer_under_a_foreign_name(engine):
    routes = [(method, path) for path, methods in app_of(engine).openapi()["paths"].items() for method in methods]
    with serving_engine(engine) as server:
        answering = {
            path
            for method, path in routes
            if server.http.request(method, path, headers={"Host": "site.example"}).status_code != 403
        }
    assert len(routes) > 40
    assert answering == {"/", "/page/{name}", "/health", "/v1/health"}


@pytest.mark.parametrize(
    ("host", "api_key", "origins", "is_allowed"),
    [
        *((host, None, [], True) for host in ("127.0.0.1:80", "192.168.1.9", "[::1]:80", "localhost", "desk:8000")),
        *((host, None, [], True) for host in ("desk.local", "host.docker.internal:8000", "App.Localhost")),
        *((host, None, [], False) for host in ("site.example", "127.0.0.1.site.example", "localhost.example:80")),
        ("site.example:8000", None, ["https://site.example"], True),
        ("site.example", None, ["https://other.example"], False),
        ("site.example", None, ["*"], True),
        ("site.example", "s3cret", [], True),
        ("LLM.example:8000", None, [], True),
        ("other.llm.example", None, [], False),
    ],
)
def test_a_guarded_get_checks_the_host(host, api_key, origins, is_allowed):
    app = FastAPI(exception_handlers={ApiError: lambda request, error: Response(status_code=error.status)})
    app.get("/", dependencies=[Depends(AccessControl([api_key] if api_key else [], origins, ["llm.example"]))])(
        lambda: "private"
    )
    reply = TestClient(app).get("/", headers={"Host": host, "X-Api-Key": "s3cret"})
    assert reply.status_code == (200 if is_allowed else 403)


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [([], True), (["--api-key", "s3cret"], False), (["--allow-unauthenticated"], False)],
)
def test_an_open_server_must_be_asked_for(flags, is_refused):
    """The model does not exist, so no command here gets as far as answering."""
    _, messages = forecheck("serve", "-m", "/no/such/model", "--host", "0.0.0.0", "--port", 0, *flags, status=2)
    assert ("--allow-unauthenticated" in messages, "/no/such/model" in messages) == (is_refused, not is_refused)


def test_the_page_works_through_a_proxy_whose_name_is_allowed(engine):
    app = create_app(
        NamedCatalog([ServedModel.from_engine(engine, ModelName("m"))]), AccessControl(allowed_hosts=["llm.example"])
    )
    proxy = TestClient(app, "http://127.0.0.1", headers={"Host": "llm.example"})
    origins = ["https://llm.example", "https://site.example"]
    assert [proxy.post("/v1/completions", json=BODY, headers={"Origin": each}).status_code for each in origins] == [
        200,
        403,
    ]


@pytest.mark.parametrize("api_key", [None, "s3cret"])
def test_cors_is_for_the_origins_that_were_named(engine, api_key):
    named, other = {"Origin": "https://app.example"}, {"Origin": "https://site.example"}
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-stainless-os",
    }
    with serving_engine(engine, api_key=api_key, cors_origins=[named["Origin"]]) as server:
        replies = [
            server.http.options("/v1/completions", headers=named | asking | {"Authorization": ""}),
            server.http.post("/v1/completions", json=BODY, headers=named),
            server.http.post("/v1/completions", json={}, headers=named),
        ]
        refused = server.http.options("/v1/completions", headers=other | asking)
    assert [reply.status_code for reply in replies] == [200, 200, 400]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {named["Origin"]}
    assert "access-control-allow-origin" not in refused.headers


def test_the_page_may_load_nothing_from_elsewhere(server):
    reply = server.http.get("/")
    assert reply.headers["content-type"] == "text/html; charset=utf-8"
    assert reply.headers["content-security-policy"].startswith("default-src 'self';")
    assert "unsafe" not in reply.headers["content-security-policy"]
