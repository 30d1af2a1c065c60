"""Downloads, through the real Hub client, from a stand-in on loopback."""

import errno
import os
import shutil
import signal
from types import SimpleNamespace

import huggingface_hub
import pytest

from converted.record_heads import HERE as HEADS
from forecheck import Engine, ModelError
from forecheck.drafting import known_drafts
from forecheck.engine.loading import draft_search
from support.heads import Pair


@pytest.mark.parametrize("is_mirror", [False, True])
def test_only_the_needed_files_are_fetched_and_only_once(hub, is_mirror):
    """A mirror may list nothing, and not say what is missing."""
    hub.is_mirror = is_mirror
    assert hub.generate("owner/open", own_process=True).returncode == 0
    assert hub.fetched == hub.model.keys()
    hub.requests = 0
    assert hub.generate("owner/open", own_process=True).returncode == 0
    assert hub.requests == 0


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert "'mamba'" in hub.generate("owner/open").stderr
    assert not any(name.endswith(".safetensors") for name in hub.fetched)


@pytest.mark.parametrize(
    ("model", "variables", "remedy"),
    [
        ("owner/gated", {}, "is gated. Accept its licence"),
        ("owner/absent", {}, "Check the name"),
        ("owner/open", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"),
        ("owner/a--b", {}, "no valid Hub id"),
    ],
)
def test_a_failed_download(hub, model, variables, remedy):
    finished = hub.generate(model, **variables)
    assert finished.returncode == 2
    assert remedy in finished.stderr
    assert "Traceback" not in finished.stderr


def test_a_model_with_pickled_weights_alone(hub):
    hub.files = {name: data for name, data in hub.files.items() if "safetensors" not in name}
    assert "convert them to safetensors" in hub.generate("owner/open").stderr
    assert "pytorch_model.bin" not in hub.fetched


def test_a_partly_cached_model_is_completed_and_still_works_offline(hub, tmp_path):
    assert hub.generate("owner/open").returncode == 0
    (settings,) = (tmp_path / "home").rglob("snapshots/*/generation_config.json")
    settings.unlink()
    assert hub.generate("owner/open", HF_HUB_OFFLINE="1").returncode == 0
    assert hub.generate("owner/open").returncode == 0
    assert settings.exists()


def test_a_cached_base_model_asks_a_hub_that_is_down_only_once(hub):
    del hub.files["generation_config.json"]
    assert hub.generate("owner/open").returncode == 0
    hub.is_down, hub.requests = True, 0
    assert hub.generate("owner/open").returncode == 0
    assert hub.requests == 1


@pytest.mark.parametrize(("largest_file", "reaches_weights"), [(512, False), (50_000, True)])
def test_a_write_that_fails_is_blamed_on_the_disk(hub, tmp_path, largest_file, reaches_weights):
    finished = hub.generate("owner/open", largest_file=largest_file)
    assert finished.returncode == 2
    assert f"Cannot save owner/open in {tmp_path}/home/hub: File too large. Set HF_HOME" in finished.stderr
    assert any(name.endswith(".safetensors") for name in hub.fetched) == reaches_weights
    assert hub.generate("owner/open").returncode == 0


def test_a_cached_model_that_cannot_be_completed_says_so(hub, tmp_path):
    assert hub.generate("owner/open").returncode == 0
    (settings,) = (tmp_path / "home").rglob("snapshots/*/generation_config.json")
    settings.resolve().unlink()
    settings.unlink()
    finished = hub.generate("owner/open", largest_file=0)
    assert finished.returncode == 0
    assert "Using only the files that were cached. Cannot save owner/open" in finished.stderr


@pytest.fixture
def fail_with(monkeypatch):
    def fail_with(error):
        def download(*arguments, **options):
            raise error

        no_checksum = SimpleNamespace(size=0, etag=None, commit_hash=None)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub, "list_repo_files", download)
        monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url: no_checksum)

    return fail_with


def wrapped(error, link):
    outer = RuntimeError("The download failed.")
    setattr(outer, link, error)
    return outer


@pytest.mark.parametrize("model", ["owner/open", "owner/open:tiny.gguf"])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS])
def test_the_forms_of_a_disks_error(fail_with, model, code):
    reason = os.strerror(code)
    plain = OSError(code, reason)
    from_xet = RuntimeError(f"Task error: File reconstruction error: IO Error: {reason} (os error {code})")
    for error in (plain, from_xet, wrapped(plain, "__cause__"), wrapped(wrapped(from_xet, "__cause__"), "__context__")):
        fail_with(error)
        with pytest.raises(ModelError, match=f"^Cannot save owner/open in .*: {reason}. Set"):
            Engine(model)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (PermissionError(errno.EACCES, "Permission denied", "blobs"), "Permission denied. Set HF_HUB_CACHE"),
        (ConnectionResetError(errno.ECONNRESET, "Connection reset by peer"), "Check the connection"),
        (RuntimeError("Network error: Connection refused (os error 111)"), "Check the connection"),
        (RuntimeError("Server error 500: No space left on device"), "Check the connection"),
        (wrapped(FileNotFoundError(errno.ENOENT, "No such file", "refs/main"), "__context__"), "Check the connection"),
    ],
    ids=range(5),
)
def test_the_disk_is_told_from_the_network(fail_with, monkeypatch, tmp_path, error, remedy):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    fail_with(error)
    with pytest.raises(ModelError, match=remedy):
        Engine("owner/open")


def test_an_automatic_draft_that_finds_no_room_is_left_out(fail_with, monkeypatch, tiny):
    monkeypatch.setattr(draft_search, "known_drafts", lambda *arguments: ["owner/open"])
    fail_with(OSError(errno.ENOSPC, "No space left on device"))
    info = Engine(tiny, "auto").info
    assert info.draft is None
    assert info.draft_note.startswith("Cannot save owner/open")


@pytest.mark.parametrize(
    ("file", "needed"), [("tiny-F16.gguf", "tiny-F16"), ("split/tiny-00002-of-00003.gguf", "split/")]
)
def test_a_gguf_file_and_its_shards_are_fetched_alone_and_once(gguf_hub, file, needed):
    assert gguf_hub.generate(f"owner/open:{file}").returncode == 0
    assert gguf_hub.fetched == {name for name in gguf_hub.files if name.startswith(needed)}
    gguf_hub.requests = 0
    assert gguf_hub.generate(f"owner/open:{file}").returncode == 0
    assert gguf_hub.requests == 0


@pytest.mark.parametrize(
    ("model", "remedy"),
    [
        ("owner/open:absent.gguf", "Name one, such as owner/open:tiny-F16.gguf (there is also split/tiny-00001-of"),
        ("owner/open:BF16", "has no GGUF file 'BF16'"),
        ("owner/open@absent:F16", "has no branch, tag or commit 'absent'"),
        ("owner/open@absent", "has no branch, tag or commit 'absent'"),
        ("owner/absent:F16", "Check the name"),
        ("owner/open:../tiny-F16.gguf", "has no GGUF file"),
        ("owner/open:split/tiny-00001-of-00003.gguf", "shard tiny-00003-of-00003.gguf is missing"),
        ("owner/gated:tiny-F16.gguf", "is gated"),
        ("owner/absent:tiny-F16.gguf", "Check the name"),
    ],
)
def test_a_gguf_file_that_cannot_be_fetched(gguf_hub, model, remedy):
    del gguf_hub.files["split/tiny-00003-of-00003.gguf"]
    finished = gguf_hub.generate(model)
    assert finished.returncode == 2
    assert remedy in " ".join(finished.stderr.split())


def test_ctrl_c_does_not_wait_for_a_download(hub):
    hub.stalls_at = 0
    with hub.start("generate", "hi", "-m", "owner/open", HF_HUB_DOWNLOAD_TIMEOUT="100") as process:
        assert hub.stalled.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130


def test_a_head_in_the_same_repository_is_fetched_with_the_model(hub):
    model, head = ((HEADS / name).read_bytes() for name in ("dspark.target.gguf", "dspark.gguf"))
    wanted = {"owl-Q4_0.gguf": model, "dspark-owl-Q8_0.gguf": head}
    hub.files = wanted | dict.fromkeys(
        ["dspark-owl-BF16.gguf", "eagle3-owl-Q8_0.gguf", "owl-MTP-Q8_0.gguf"], b"unwanted"
    )
    assert "DSpark head owner/open:dspark-owl-Q8_0.gguf" in hub.generate("owner/open:owl-Q4_0.gguf").stderr
    assert hub.fetched == wanted.keys()
    hub.requests = 0
    assert "DSpark head" in hub.generate("owner/open:owl-Q4_0.gguf").stderr
    assert hub.requests == 0


def test_a_known_head_has_no_tokenizer_and_works_offline(hub, tmp_path, monkeypatch, caplog):
    pair = Pair(tmp_path, "dspark")
    hub.files = {path.name: path.read_bytes() for path in pair.draft.iterdir()}
    monkeypatch.setattr(known_drafts, "_HEADS", {("qwen3", 72, 2, 512): "owner/open"})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
    assert "is a draft head" in hub.generate("owner/open").stderr
    assert "model.safetensors" not in hub.fetched
    shutil.copy(pair.draft / "model.safetensors", next(tmp_path.glob("home/hub/*/snapshots/*")))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert Engine(pair.model).info.draft == "owner/open"
    assert not caplog.text
