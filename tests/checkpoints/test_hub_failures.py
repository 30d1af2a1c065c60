"""A Hub that is busy, that refuses a token, or whose bytes arrive wrong."""

import json

import huggingface_hub
import pytest

from forecheck import Engine, ModelError, local_models, pull

MODELS = ["owner/open", "owner/open:tiny-F16.gguf", "owner/open:split/tiny-00001-of-00003.gguf"]
WEIGHTS = r".*(2-of-\d+\.safetensors|F16\.gguf|2-of-\d+\.gguf)"
LACKS_PERMISSION = "Please enable access to public gated repositories in your fine-grained token settings."


@pytest.fixture
def waits(gguf_hub, monkeypatch):
    gguf_hub.files |= gguf_hub.model
    return gguf_hub.connect(monkeypatch)


def cached(tmp_path):
    snapshots = tmp_path.glob("home/hub/*/snapshots/*")
    return {path.relative_to(each).as_posix(): path for each in snapshots for path in each.rglob("*") if path.is_file()}


def assert_only_right_bytes_are_kept(hub, tmp_path):
    assert all(path.read_bytes() in hub.files.values() for path in tmp_path.glob("home/hub/*/blobs/*"))


@pytest.mark.parametrize("model", MODELS)
def test_a_rate_limit_is_waited_out_and_the_checksum_still_checked(hub, waits, tmp_path, model):
    hub.failures, hub.corrupts = [("HEAD .*(safetensors|gguf)", 429, {"Retry-After": "30"})] * 3, True
    with pytest.raises(ModelError, match="does not match its checksum"):
        pull(model, None)
    assert not hub.failures
    assert min(waits) >= 30
    assert_only_right_bytes_are_kept(hub, tmp_path)
    hub.corrupts = False
    assert Engine(model, None).info.model == model


@pytest.mark.parametrize("model", MODELS)
def test_passing_failures_are_retried(hub, waits, model):
    hub.failures = [(f"{method} {WEIGHTS}", status) for method in ("HEAD", "GET") for status in (503, 429, 502)]
    if model == "owner/open":
        hub.failures += [("GET /api/", 503), ("HEAD .*/config.json", 500), ("GET .*/tokenizer.json", 503)]
    assert Engine(model, None).info.model == model
    assert not hub.failures


@pytest.mark.parametrize(("method", "status"), [("HEAD", 429), ("GET", 429), ("HEAD", 503), ("GET", 503)])
def test_a_lasting_failure_is_named(hub, waits, method, status):
    hub.failures = [(f"{method} {WEIGHTS}", status)] * 20
    with pytest.raises(ModelError, match=f"HTTP {status}, even after retries. Try again later"):
        Engine(MODELS[1], None)
    assert (len(waits), hub.sent) == (5, [])


def test_a_rate_limit_does_not_pass_an_old_revision_off_as_the_latest(hub, waits, tmp_path):
    pull("owner/open", None)
    hub.files["generation_config.json"] = b'{"top_p": 7}'
    hub.failures = [("HEAD .*/config.json", 429)] * 2
    with pytest.raises(ModelError, match="top_p"):
        pull("owner/open", None)


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("file", ["config.json", "tokenizer.json"])
def test_a_small_file_is_checked_too(hub, waits, tmp_path, file, is_mirror):
    hub.garbled, hub.is_mirror = {file}, is_mirror
    with pytest.raises(ModelError, match=f"{file} of owner/open does not match its checksum"):
        Engine("owner/open", None)
    assert_only_right_bytes_are_kept(hub, tmp_path)


def test_a_file_too_large_for_http_is_checked_too(hub, waits, tmp_path, monkeypatch):
    ask, content = huggingface_hub.get_hf_file_metadata, [b"wrong", hub.files["tiny-F16.gguf"]]

    def with_xet(url):
        return huggingface_hub.HfFileMetadata(**vars(ask(url)) | {"xet_file_data": object()})

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", with_xet)
    monkeypatch.setattr(huggingface_hub.constants, "MAX_HTTP_DOWNLOAD_SIZE", 1000)
    monkeypatch.setattr(
        "forecheck.checkpoints.blobs.xet_get", lambda incomplete_path, **_: incomplete_path.write_bytes(content.pop(0))
    )
    with pytest.raises(ModelError, match="does not match its checksum"):
        pull(MODELS[1], None)
    assert_only_right_bytes_are_kept(hub, tmp_path)
    assert pull(MODELS[1], None).weights == "f16"


@pytest.mark.parametrize(
    ("model", "file"),
    [
        (MODELS[0], "model-00002"),
        (MODELS[0], "tokenizer.json"),
        (MODELS[1], "tiny-F16"),
        (MODELS[2], "split/tiny-00003"),
    ],
)
def test_pull_replaces_a_damaged_file_in_the_cache(hub, waits, tmp_path, model, file):
    pull(model, None)
    name, path = next(each for each in cached(tmp_path).items() if each[0].startswith(file))
    path.write_bytes(hub.files[name][:-1000] + bytes(1000))
    with pytest.raises(ModelError, match=r"unfinished download.*`forecheck pull`"):
        Engine(model, None)
    assert [(each.runs_as, "unfinished download" in each.note) for each in local_models()] == [(None, True)]
    pull(model, None)
    assert path.read_bytes() == hub.files[name]


def test_pull_keeps_a_config_that_was_edited_in_the_cache(hub, waits, tmp_path):
    pull("owner/open", None)
    config = cached(tmp_path)["config.json"]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 300}))
    assert pull("owner/open", None).context == 300


def test_a_cached_file_is_pulled_offline(hub, waits, monkeypatch):
    pull(MODELS[2], None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pull(MODELS[2], None).model == MODELS[2]


@pytest.mark.parametrize("model", [*MODELS[:2], "owner/open:F16"])
@pytest.mark.parametrize(
    ("request_pattern", "status", "headers"),
    [
        (".", 403, {"X-Error-Message": LACKS_PERMISSION}),
        (f"GET {WEIGHTS}", 403, {"X-Error-Message": LACKS_PERMISSION}),
        ("/resolve/", 403, {"X-Error-Message": "Your request is awaiting a review.", "X-Error-Code": "GatedRepo"}),
        (".", 401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    ],
    ids=range(4),
)
def test_a_refusal_gives_the_hubs_own_reason(hub, waits, model, request_pattern, status, headers):
    hub.failures = [(request_pattern, status, headers)] * 20
    with pytest.raises(ModelError, match=f"The Hub says: {headers['X-Error-Message']}$") as raised:
        pull(model, None)
    assert "Check the name" not in str(raised.value)
    assert not waits


def test_the_hubs_reason_cannot_steer_a_terminal(hub, waits):
    hub.failures = [(".", 403, {"X-Error-Message": "No\x1b[2Jentry"})] * 20
    with pytest.raises(ModelError, match=r"says: No \[2Jentry$"):
        pull("owner/open", None)
