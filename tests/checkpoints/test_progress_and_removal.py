"""`pull`'s callback and `LocalModel.remove`, for the Hub's cache."""

import shutil
from pathlib import Path

import pytest

import forecheck
from forecheck import ModelError, OptionError
from support.pooling import write_pooling_model


def listed():
    return {each.name: each for each in forecheck.local_models()}


def cache_of(hub):
    return Path(hub.variables["HF_HOME"]) / "hub" / "models--owner--open"


def stored_bytes(hub):
    return sum(path.stat().st_size for path in cache_of(hub).glob("blobs/*"))


@pytest.mark.parametrize("error", [OSError("enough"), ModelError("enough"), KeyError("enough")])
def test_an_exception_from_the_callback_stops_a_download_that_then_resumes(gguf_hub, monkeypatch, error):
    gguf_hub.connect(monkeypatch)
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 10_000)

    def stop(file, completed, total):
        if completed >= 30_000:
            raise error

    with pytest.raises(type(error)) as raised:
        forecheck.pull("owner/open:F16", None, progress=stop)
    assert (raised.value, listed()) == (error, {})
    calls, size = [], len(gguf_hub.files["tiny-F16.gguf"])
    forecheck.pull("owner/open:F16", None, progress=lambda *call: calls.append(call))
    assert calls == [("tiny-F16.gguf", done, size) for done in [*range(30_000, size, 10_000), size]]
    assert gguf_hub.sent == [("tiny-F16.gguf", 0), ("tiny-F16.gguf", 30_000)]


def test_the_callback_must_be_a_function(tiny):
    with pytest.raises(OptionError, match="progress must be a function"):
        forecheck.pull(tiny, progress=True)


def test_removing_a_file_leaves_the_others_of_its_repository(gguf_hub, monkeypatch):
    gguf_hub.connect(monkeypatch)
    whole, split = (forecheck.pull(f"owner/open:{choice}", None).model for choice in ("F16", "split/tiny"))
    assert len(listed()[split].files_to_remove()) == 3
    listed()[split].remove()
    assert {name: each.runs_as for name, each in listed().items()} == {whole: "native"}
    assert stored_bytes(gguf_hub) == len(gguf_hub.files["tiny-F16.gguf"])
    listed()[whole].remove()
    assert not cache_of(gguf_hub).exists()


def test_removing_a_revision_leaves_the_blobs_that_another_shares(hub, monkeypatch):
    hub.connect(monkeypatch)
    shard = max(name for name in hub.model if name.endswith(".safetensors"))
    hub.branches["other"] = hub.files | {shard: hub.files[shard][:-4] + b"\1\1\1\1"}
    for name in ("owner/open", "owner/open@other"):
        forecheck.pull(name, None)
    hub.files = hub.files | {"README.md": b"a later commit with the same weights"}
    forecheck.pull("owner/open", None)
    before, model = stored_bytes(hub), listed()["owner/open"]
    assert sum(model.files_to_remove().values()) == len(hub.files[shard])
    model.remove()
    assert before - stored_bytes(hub) == len(hub.files[shard])
    assert {name: each.runs_as for name, each in listed().items()} == {"owner/open@other": "native"}


def test_other_programs_weights_and_the_targets_of_links_stay(hub, monkeypatch, tmp_path):
    hub.connect(monkeypatch)
    forecheck.pull("owner/open", None)
    (snapshot,) = cache_of(hub).glob("snapshots/*")
    (snapshot / "pytorch_model.bin").write_bytes(b"theirs")
    shard, outside = next(snapshot.glob("*.safetensors")), tmp_path / "outside"
    shard.resolve().rename(outside)
    shard.unlink()
    shard.symlink_to(outside)
    listed()["owner/open"].remove()
    assert listed() == {}
    assert all(path.is_file() for path in (outside, snapshot / "pytorch_model.bin", snapshot / "config.json"))


@pytest.mark.parametrize("way", ["link", "reference"])
def test_a_folder_that_the_cache_only_points_to_stays(hub, monkeypatch, tiny, tmp_path, way):
    hub.connect(monkeypatch)
    mine, empty = shutil.copytree(tiny, tmp_path / "home/models/mine"), tmp_path / "home/empty"
    for folder in (empty, cache_of(hub) / "refs", cache_of(hub) / "snapshots"):
        folder.mkdir(parents=True)
    (cache_of(hub) / "refs/main").write_text("abc" if way == "link" else str(mine))
    if way == "link":
        (cache_of(hub) / "snapshots/abc").symlink_to(mine)
    with pytest.raises(ModelError, match="outside the cache"):
        listed()["owner/open"].remove()
    assert (empty.exists(), listed()["owner/open"].runs_as) == (True, "native")


def test_an_embedding_model_goes_with_its_dense_layers(hub, monkeypatch):
    hub.connect(monkeypatch)
    (snapshot := cache_of(hub) / "snapshots/abc").mkdir(parents=True)
    write_pooling_model(snapshot, "bert-cls")
    listed()["owner/open@abc"].remove()
    assert not cache_of(hub).exists()
