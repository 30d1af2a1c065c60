"""A GGUF file on the Hub is judged by its header. The real Hub client talks to a stand-in that counts the bytes."""

import re
import shutil

import pytest

import forecheck
from converted.record import HERE as CONVERTED
from forecheck import Engine, ModelError, OptionError, machine, pull
from forecheck.checkpoints.model_names import HubName
from forecheck.models.checkpoint import open_checkpoint
from forecheck.models.tensor_check import check_tensors
from support.gguf_files import write_gguf
from support.hub import serving_hub

NAME = "owner/open:owl.gguf"
# A GGUF file may have bytes after its last tensor. These stand for the weights of a large model.
WEIGHTS = bytes(range(256)) * 2048
ONE_REQUEST = 256 << 10
FAULTS = {
    "architecture": ({"metadata": {"general.architecture": "rwkv7"}}, "architecture 'rwkv7'"),
    "setting": ({"metadata": {"llama.attention.clamp_kqv": 8.0}}, "clamp_kqv to 8.0"),
    "pre-tokenizer": ({"metadata": {"tokenizer.ggml.pre": "owlish"}}, "pre-tokenizer 'owlish'"),
    "sampler": ({"metadata": {"general.sampling.mirostat": 2}}, "mirostat"),
    "unknown tensor": ({"tensors": {"blk.0.owl.weight": [1.0]}}, "blk.0.owl.weight"),
    "missing tensor": ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks the tensor"),
}


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    with serving_hub(tiny, tmp_path / "home") as server:
        server.connect(monkeypatch)
        yield server


@pytest.fixture
def publish(hub, tiny, tmp_path):
    def publish(**changes):
        shutil.rmtree(folder := tmp_path / "files", ignore_errors=True)
        folder.mkdir()
        first = write_gguf(tiny, folder / "owl.gguf", **changes)
        hub.files = {path.name: path.read_bytes() + WEIGHTS for path in folder.iterdir()}
        return first

    return publish


@pytest.mark.parametrize("fault", FAULTS)
def test_a_file_is_refused_after_one_range_and_as_it_is_on_disk(hub, publish, tmp_path, fault):
    changes, message = FAULTS[fault]
    path = publish(**changes)
    with pytest.raises(ModelError, match=message) as on_disk:
        Engine(path, None)
    for load in (Engine, pull):
        with pytest.raises(ModelError) as on_hub:
            load(NAME, None)
        assert str(on_hub.value) == str(on_disk.value).replace(str(path), NAME)
    assert (hub.sent, hub.part_bytes) == ([], 2 * ONE_REQUEST)
    assert not list(tmp_path.glob("home/hub/*/blobs/*"))


@pytest.mark.parametrize("command", ["pull", "generate hi -m", "serve --port 0 -m", "verify -m", "bench -m"])
def test_each_command_refuses_before_the_download(hub, publish, command):
    publish(**FAULTS["architecture"][0])
    finished = hub.run_in_process(*command.split(), NAME)
    assert (finished.returncode, "architecture 'rwkv7'" in finished.stderr, hub.sent) == (2, True, [])


def test_a_bad_option_or_draft_is_refused_before_the_download(hub, publish):
    publish()
    hub.files["draft.gguf"] = b"No model is in this file."
    for options in ({"backend": "torch"}, {"context": 10**9}):
        with pytest.raises(OptionError, match=next(iter(options))):
            Engine(NAME, None, **options)
    with pytest.raises(ModelError, match=r"^owner/open:draft.gguf is truncated or corrupt .* Use another file.$"):
        Engine(NAME, "owner/open:draft.gguf")
    assert hub.sent == []


def test_a_fault_in_the_last_shard_is_found_before_the_first_is_fetched(hub, publish):
    first = publish(tensors_per_shard=8, **FAULTS["unknown tensor"][0])
    with pytest.raises(ModelError, match=r"blk\.0\.owl"):
        Engine(f"owner/open:{first.name}", None)
    assert (hub.sent, hub.part_bytes) == ([], len(hub.files) * ONE_REQUEST)


def test_only_the_missing_shard_is_read_and_fetched(hub, publish, tmp_path):
    name = f"owner/open:{publish(tensors_per_shard=8).name}"
    pull(name, None)
    (last := max(tmp_path.glob("home/hub/*/snapshots/*/*"))).resolve().unlink()
    last.unlink()
    hub.sent, hub.part_bytes = [], 0
    Engine(name, None)
    assert (hub.sent, hub.part_bytes) == ([(last.name, 0)], ONE_REQUEST)


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_long_header_and_settings_in_tensors_are_read_as_on_disk(hub, publish, tmp_path, takes_ranges):
    """Phi-4's LongRoPE factors are tensors. A mirror may ignore ranges."""
    hub.takes_ranges = takes_ranges
    long = publish(metadata={"general.tags": [f"tag {number}" * 9 for number in range(9000)]})
    hub.files["phi4.gguf"] = (CONVERTED / "phi4.gguf").read_bytes()
    for path in (long, CONVERTED / "phi4.gguf"):
        assert (
            open_checkpoint(HubName("owner/open", None, path.name)).raw_config == open_checkpoint(str(path)).raw_config
        )
    assert hub.sent == []


@pytest.mark.parametrize(
    "path", sorted([*CONVERTED.glob("*.gguf"), *CONVERTED.glob("ollama/*.gguf")]), ids=lambda path: path.stem
)
def test_each_converters_files_pass_the_check_of_tensors(path):
    opened = open_checkpoint(str(path))
    check_tensors(opened.architecture, opened.tensors())


def test_an_accepted_file_is_fetched_once_and_pull_gives_its_memory(hub, publish):
    path = publish()
    output = hub.run_in_process("pull", NAME).stdout
    assert (hub.sent, hub.part_bytes) == ([("owl.gguf", 0)], ONE_REQUEST)
    megabytes = int(re.search(r"It needs (\d+) MB of memory for 512 tokens", output)[1])
    assert megabytes == round(pull(path, None).memory_bytes / 1e6)
    assert hub.run_in_process("pull", NAME).stdout == output
    assert (len(hub.sent), hub.part_bytes) == (1, ONE_REQUEST)


def test_a_refused_update_leaves_the_cached_version(hub, publish):
    publish()
    pull(NAME, None)
    publish(**FAULTS["setting"][0])
    with pytest.raises(ModelError, match="clamp_kqv"):
        pull(NAME, None)
    assert len(hub.sent) == 1
    assert [(each.name, each.runs_as) for each in forecheck.local_models()] == [(NAME, "native")]


def test_a_header_is_never_joined_to_another_versions_weights(hub, publish):
    publish()
    opened = open_checkpoint(NAME)
    publish(metadata={"llama.rope.freq_base": 5.0})
    with pytest.raises(ModelError, match="changed on the Hub"):
        opened.tensors()


def test_a_file_too_large_for_the_memory_is_announced_before_it_is_fetched(hub, publish, monkeypatch, caplog):
    name = f"owner/open:{publish(tensors_per_shard=8).name}"
    monkeypatch.setattr(machine, "available_memory", lambda: 2 * len(WEIGHTS))  # Each shard alone would fit.
    opened, hub.is_down = open_checkpoint(name), True
    with pytest.raises(ModelError, match="HTTP 503"):
        opened.tensors()
    assert "will be streamed" in caplog.text


def test_a_table_that_stays_on_disk_needs_no_memory_and_is_read_once_fetched(hub, monkeypatch, caplog):
    path, options = CONVERTED / "qwen4exp.gguf", {"seed": 0, "max_tokens": 4, "logprobs": 1}
    hub.files = {"owl.gguf": path.read_bytes()}
    with monkeypatch.context() as patch:
        patch.setattr(machine, "available_memory", lambda: path.stat().st_size - 1)
        open_checkpoint(NAME).tensors()
    assert "will be streamed" not in caplog.text
    fetched, local = (Engine(name, None).generate("hello", **options) for name in (NAME, path))
    assert fetched.logprobs == local.logprobs
