"""`pull` and `list`, against a stand-in for the Hub."""

import json
import re
import signal

import httpx
import pytest

from converted.record_heads import HERE as HEADS
from support.servers import wait_until

# The Hub's client writes in pieces of 10 MiB.
DOWNLOAD_CHUNK_BYTES = 10 << 20


def list_models(hub):
    models = json.loads(hub.run_in_process("list", "--json").stdout)["models"]
    return {each.pop("name"): each for each in models}


@pytest.fixture
def partial_download(gguf_hub, tmp_path):
    """The file that a killed download left. A GGUF file may have bytes after its last tensor."""
    hub = gguf_hub
    hub.files["tiny-F16.gguf"] += bytes(range(256)) * (DOWNLOAD_CHUNK_BYTES // 128)
    hub.stalls_at = DOWNLOAD_CHUNK_BYTES + 1
    with hub.start("pull", "owner/open:F16", HF_HUB_DOWNLOAD_TIMEOUT="100") as process:
        (partial,) = wait_until(lambda: [each for each in tmp_path.rglob("*.incomplete") if each.stat().st_size])
        wait_until(lambda: partial.stat().st_size == DOWNLOAD_CHUNK_BYTES)
        process.send_signal(signal.SIGKILL)
    hub.stalls_at, hub.sent = None, []
    return partial


@pytest.mark.parametrize(
    ("trouble", "starts"), [(None, [DOWNLOAD_CHUNK_BYTES]), ("damage", [DOWNLOAD_CHUNK_BYTES, 0]), ("no ranges", [0])]
)
def test_a_download_resumes_and_is_checked(gguf_hub, partial_download, tmp_path, trouble, starts):
    assert list_models(gguf_hub) == {}
    gguf_hub.takes_ranges = trouble != "no ranges"
    if trouble == "damage":
        partial_download.write_bytes(bytes(DOWNLOAD_CHUNK_BYTES))
    assert "owner/open:tiny-F16.gguf is ready" in gguf_hub.run("pull", "owner/open:F16").stdout
    assert [start for _, start in gguf_hub.sent] == starts
    assert next(tmp_path.glob("home/hub/*/snapshots/*/*.gguf")).read_bytes() == gguf_hub.files["tiny-F16.gguf"]
    assert not list(tmp_path.rglob("*.incomplete"))


def test_wrong_bytes_are_never_kept(gguf_hub):
    gguf_hub.corrupts = True
    assert "does not match its checksum" in gguf_hub.run("pull", "owner/open").stderr
    assert list_models(gguf_hub) == {}


def test_a_model_and_its_draft_then_run_offline(hub):
    model, head = ((HEADS / name).read_bytes() for name in ("dspark.target.gguf", "dspark.gguf"))
    hub.files = {"owl-Q4_0.gguf": model, "dspark-owl-Q8_0.gguf": head}
    assert "with no draft model" in hub.run("pull", "owner/open", "--draft", "none").stdout
    assert "with draft owner/open:dspark-owl-Q8_0.gguf" in hub.run("pull", "owner/open").stdout
    assert "DSpark head" in hub.generate("owner/open", HF_HUB_OFFLINE="1").stderr
    assert {name: (each["runs_as"], each["size_bytes"]) for name, each in list_models(hub).items()} == {
        "owner/open:dspark-owl-Q8_0.gguf": ("head", len(head)),
        "owner/open:owl-Q4_0.gguf": ("native", len(model)),
    }


def test_pulling_again_updates_and_fetches_only_what_changed(hub):
    assert hub.run("pull", "owner/open").returncode == 0
    assert hub.fetched == hub.model.keys()
    hub.sent, hub.files["generation_config.json"] = [], b'{"top_p": 7}'
    assert hub.generate("owner/open").returncode == 0
    assert "top_p" in hub.run("pull", "owner/open").stderr
    assert "top_p" in hub.generate("owner/open").stderr
    assert (hub.sent, list(list_models(hub))) == ([], ["owner/open"])


def test_what_was_whole_still_runs_offline_when_main_has_moved(gguf_hub):
    hub = gguf_hub
    hub.files |= hub.model
    assert hub.run("pull", "owner/open", "owner/open:F16").returncode == 0
    shard = max(name for name in hub.model if name.endswith(".safetensors"))
    hub.files[shard] = hub.files[shard][:-2] + b"ab"
    hub.corrupts = True
    assert hub.run("pull", "owner/open").returncode == 2
    assert [hub.generate(name, HF_HUB_OFFLINE="1").returncode for name in ("owner/open", "owner/open:F16")] == [0, 0]
    hub.corrupts, hub.sent = False, []
    assert "@" not in hub.generate("owner/open").stderr
    assert [name for name, _ in hub.sent] == [shard]


def test_a_server_downloads_nothing_once_it_has_started(hub, tiny):
    del hub.files["generation_config.json"]  # Without this file, loading asks the Hub whether it exists.
    with hub.start("serve", "-m", tiny, "-m", "owner/open", "--port", "0") as process:
        try:
            address = next(re.search(r"http://[\d.:]+", line) for line in process.stderr if "Serving" in line)[0]
            hub.requests, body = 0, {"model": "owner/open", "prompt": "a", "max_tokens": 1}
            assert httpx.post(f"{address}/v1/completions", json=body, timeout=60).status_code == 200
            assert hub.requests == 0
        finally:
            process.terminate()


def test_the_list_says_how_each_runs_without_a_request(gguf_hub, tmp_path):
    hub = gguf_hub
    assert "forecheck pull" in hub.run("list").stderr
    hub.branches["v2"] = hub.model
    assert hub.run("pull", "owner/open:split/", "owner/open:F16", "owner/open@v2").returncode == 0
    next(tmp_path.glob("home/hub/*/snapshots/*/split/*3-of*")).unlink()
    for name, config in [("mamba", "MambaForCausalLM"), ("bloom", "BloomForCausalLM"), ("bert", "BertForMaskedLM")]:
        (snapshot := tmp_path / f"home/hub/models--other--{name}/snapshots/abc").mkdir(parents=True)
        files = hub.model | {"config.json": json.dumps({"model_type": name, "architectures": [config]}).encode()}
        for file, data in files.items():
            (snapshot / file).write_bytes(data)
    hub.requests, models = 0, list_models(hub)
    assert {name: each["runs_as"] for name, each in models.items()} == {
        "other/bloom@abc": "torch",
        "other/mamba@abc": None,
        "owner/open:split/tiny-00001-of-00003.gguf": None,
        "owner/open:tiny-F16.gguf": "native",
        "owner/open@v2": "native",
    }
    assert "cannot roll back" in models["other/mamba@abc"]["note"]
    rows = hub.run_in_process("list").stdout.splitlines()[1:]
    assert [row.split()[0] for row in rows] == list(models)
    assert "tiny-00003-of-00003.gguf is missing" in rows[2]
    assert hub.requests == 0
