"""The prompt cache on disk. A new engine stands for a restart, but for one test that starts real processes."""

import errno
import itertools
import json
import os
import random
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from forecheck import Engine, OptionError
from forecheck.backends import disk_store, prompt_cache
from forecheck.models.weights import Weights
from support import internals
from support.commands import FORECHECK
from support.heads import Pair
from support.models import END, edited_copy, write_tiny
from support.operations import PATHS
from support.scripts import outcome

TEXT = random.Random(0).choices(range(10, 260), k=2000)
SYSTEM = [*TEXT[:200], END]
FIRST, SECOND = ([*SYSTEM, *TEXT[start : start + 90], END, 7, 8] for start in (500, 700))
OPTIONS = {"seed": 3, "max_tokens": 8, "ignore_eos": True, "logprobs": 2}


@pytest.fixture
def restarted(tmp_path):
    """A function that generates on a new engine, checks the answer, and returns the number of cached tokens."""

    def generate(model, prompt, draft=None, prompt_cache_gb=10, **arguments):
        engine = Engine(model, draft, prompt_cache=tmp_path / "cache", prompt_cache_gb=prompt_cache_gb, **arguments)
        result = engine.generate(prompt, speculation=3, **OPTIONS)
        internals.flush_disk_cache(engine)
        plain = Engine(model, None, **arguments).generate(prompt, speculation="off", **OPTIONS)
        assert outcome(result) == outcome(plain)
        generate.stats = result.stats
        return result.stats.cached_tokens

    return generate


@pytest.fixture
def files(tmp_path):
    return lambda: sorted((tmp_path / "cache").glob("*/*"), key=lambda path: int(path.name.split(".")[1]))


@pytest.mark.parametrize("kv_cache_dtype", ["f16", "int8"])
@pytest.mark.parametrize(
    "architecture", ["llama", "mistral", "gemma4_text", "qwen3_5_text", "lfm2", "gpt2", "deepseek_v3", "qwen4_exp_text"]
)
def test_a_system_prompt_survives_a_restart(restarted, tiny_of, architecture, kv_cache_dtype):
    arguments = {"draft": tiny_of(architecture, 0.1), "kv_cache_dtype": kv_cache_dtype}
    assert restarted(tiny_of(architecture), FIRST, **arguments) == 0
    assert 192 <= restarted(tiny_of(architecture), SECOND, **arguments) <= len(SYSTEM)
    assert restarted(tiny_of(architecture), [*FIRST[:-2], *TEXT[900:950], END], **arguments) >= 256


@pytest.mark.parametrize("name", ["mtp", "assistant", "dspark", "eagle3"])
def test_a_head_guesses_alike_after_a_restart(restarted, tmp_path, name):
    pair = Pair(tmp_path, name)
    assert restarted(pair.model, FIRST, pair.draft) == 0
    cold = restarted.stats
    assert restarted(pair.model, FIRST, pair.draft) >= 256
    assert (restarted.stats.drafted_by, restarted.stats.accepted_by) == (cold.drafted_by, cold.accepted_by)


def test_two_commands_share_the_cache(tiny, tmp_path):
    def run():
        flags = "--prompt-cache", tmp_path, "--kv-cache-dtype", "int8", "--seed", "1", "--max-tokens", "5", "--json"
        return json.loads(subprocess.check_output([FORECHECK, "generate", "-m", tiny, *flags, "abc " * 70]))

    first, second = run(), run()
    assert (first["stats"]["cached_tokens"], second["stats"]["cached_tokens"]) == (0, 256)
    assert first["token_ids"] == second["token_ids"]


def test_whatever_changes_the_bits_changes_the_key(restarted, tiny, sibling, tmp_path, monkeypatch):
    model = edited_copy(tiny, tmp_path / "model")
    assert [restarted(model, FIRST), restarted(model, FIRST, threads=1)] == [0, 256]
    assert restarted(model, FIRST, weights="f32") == 0
    assert restarted(model, FIRST, kv_cache_dtype="int8") == 0
    with mock.patch.object(prompt_cache, "_code_fingerprint", lambda: ["another release"]):
        assert restarted(model, FIRST) == 0
    with mock.patch.dict(os.environ, FORECHECK_ISA=PATHS[-1]):
        assert restarted(model, FIRST) == (0 if len(PATHS) > 1 else 256)
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.01}))
    assert restarted(model, FIRST) == 0
    # Other weights in the same file, with its size and its time.
    before = (weights := model / "model.safetensors").stat()
    weights.write_bytes((sibling / "model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert restarted(model, FIRST) == 0


DAMAGE = {
    "a flipped bit": lambda data, other: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    "cut short": lambda data, other: data[:-1],
    "empty": lambda data, other: b"",
    "too long": lambda data, other: data + b"\0",
    "another's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_damaged_file_is_rebuilt(restarted, files, tiny_of, architecture, damage):
    restarted(model := tiny_of(architecture), FIRST)
    whole = restarted(model, FIRST)
    for path in files()[1:]:
        path.write_bytes(DAMAGE[damage](path.read_bytes(), files()[0].read_bytes()))
        assert restarted(model, FIRST) < whole or "tail" in path.name
    assert restarted(model, FIRST) == whole


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "gemma3_text", "mistral"])
def test_one_run_rebuilds_all_damaged_files(restarted, files, tiny_of, architecture):
    restarted(model := tiny_of(architecture), FIRST)
    wholes = [restarted(model, FIRST), restarted(model, SECOND)]
    for path in files():
        path.write_bytes(b"")
    assert [restarted(model, prompt) for prompt in (FIRST, FIRST, SECOND)] == [0, *wholes]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "gemma3_text", "mistral"])
def test_a_system_prompt_outlives_the_questions(restarted, files, tiny_of, tmp_path, architecture):
    restarted(model := tiny_of(architecture), FIRST)
    gigabytes = 4 * sum(path.stat().st_size for path in files()) / 1e9
    engine = Engine(model, None, prompt_cache=tmp_path / "cache", prompt_cache_gb=gigabytes)
    for start in range(1000, 1040):
        engine.generate([*SYSTEM, *TEXT[start : start + 90], END, 7, 8], **OPTIONS)
    internals.flush_disk_cache(engine)
    assert restarted(model, SECOND) >= 192


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize(
    "program",
    [
        "stream = engine.stream(prompt, max_tokens=500, ignore_eos=True); [next(stream) for _ in range(3)]",
        "Thread(target=lambda: (main_thread().join(), engine.generate(prompt, max_tokens=3))).start()",
    ],
    ids=["in the middle of an answer", "while a thread works on"],
)
def test_a_prompt_is_saved_though_the_program_ends(restarted, tiny_of, tmp_path, architecture, program):
    model = tiny_of(architecture)
    start = f"engine = Engine({str(model)!r}, None, prompt_cache={str(tmp_path / 'cache')!r}); prompt = {FIRST}"
    subprocess.run(
        [sys.executable, "-c", f"from forecheck import *; from threading import *; {start}; {program}"], check=True
    )
    assert restarted(model, FIRST) >= 256


def test_weights_that_are_replaced_while_they_load(restarted, tiny, sibling, tmp_path, caplog):
    model, fill = edited_copy(tiny, tmp_path / "model"), Weights.fill

    def fill_and_replace(weights, threads):
        fill(weights, threads)
        Path(shutil.copy(sibling / "model.safetensors", tmp_path)).replace(model / "model.safetensors")

    with mock.patch.object(Weights, "fill", fill_and_replace):
        Engine(model, None, prompt_cache=tmp_path / "cache").generate(FIRST, **OPTIONS)
    assert "changed while it was loading" in caplog.text
    assert restarted(model, FIRST) == 0


def test_a_slow_disk_hides_no_memory_and_holds_little(files, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_store, "_MAX_BACKLOG_BYTES", 1)
    engines, disk = [Engine(tiny, None, prompt_cache=tmp_path / "cache"), Engine(tiny, None)], threading.Event()
    disk_store._submit(lambda: disk.wait(30))
    for engine, start in itertools.product(engines, (0, 300, 600)):
        engine.generate(TEXT[start : start + 260], speculation="off", **OPTIONS)
    disk.set()
    internals.flush_disk_cache(engines[0])
    assert (engines[0].status.cache_bytes, len(files())) == (engines[1].status.cache_bytes, 4)


def test_the_cache_keeps_within_its_size_and_drops_what_was_used_longest_ago(restarted, files, tiny):
    texts = [TEXT[start : start + 260] for start in (0, 300, 600)]
    restarted(tiny, texts[0])
    budget = 10 * files()[0].stat().st_size
    order = [1, 0, 2, 0, 1]
    assert [restarted(tiny, texts[i], prompt_cache_gb=(budget + 1) / 1e9) for i in order] == [0, 256, 0, 256, 128]
    assert sum(path.stat().st_size for path in files()) == budget


def test_the_cache_is_private_and_leaves_other_files_alone(restarted, files, tiny, tmp_path):
    restarted(tiny, FIRST)
    folder = files()[0].parent
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *files())} == {0o700, 0o600}
    (notes := folder / "notes.1.kv").write_text("mine")
    restarted(tiny, TEXT[1000:1300], prompt_cache_gb=1e-9)
    assert files() == [notes]


def test_clear_cache_clears_the_disk(restarted, files, tiny, tmp_path):
    restarted(tiny, FIRST, kv_cache_dtype="int8")
    engine = Engine(tiny, None, prompt_cache=tmp_path / "cache")
    engine.generate(FIRST, **OPTIONS)
    engine.clear_cache()
    assert (files(), engine.generate(FIRST, **OPTIONS).stats.cached_tokens) == ([], 0)


@pytest.mark.parametrize("is_sudden", [False, True])
def test_a_full_disk_costs_only_a_warning(restarted, files, tiny, monkeypatch, caplog, is_sudden):
    with monkeypatch.context() as full:
        if is_sudden:
            full.setattr(disk_store, "_checksum", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        else:
            full.setattr(shutil, "disk_usage", lambda path: mock.Mock(free=10**6))
        restarted(tiny, FIRST)
    assert (files(), ["prompt cache" in message for message in caplog.messages]) == ([], [True])
    assert [restarted(tiny, FIRST), restarted(tiny, FIRST)] == [0, 256]


def test_a_disk_that_others_have_filled_keeps_its_entries(restarted, tiny, monkeypatch):
    restarted(tiny, FIRST)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: mock.Mock(free=9 * 10**8))
    assert [restarted(tiny, TEXT[1000:1300]), restarted(tiny, FIRST)] == [0, 256]


def test_an_empty_flag_is_not_the_current_folder(tiny, tmp_path):
    command = [FORECHECK, "generate", "-m", tiny, "--prompt-cache", "", "abc"]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert ("must be a folder" in finished.stderr, list(tmp_path.iterdir())) == (True, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt_cache": __file__}, "Cannot keep a prompt cache in .*test_prompt_cache.py"),
        ({"prompt_cache": ""}, "prompt_cache must be a folder"),
        ({"prompt_cache_gb": 0}, "prompt_cache_gb"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype.*int8"),
        ({"kv_cache_dtype": "int8", "backend": "torch"}, "Leave out kv_cache_dtype"),
    ],
)
def test_bad_settings(tiny, arguments, message):
    with pytest.raises(OptionError, match=message):
        Engine(tiny, None, **arguments)


@pytest.mark.parametrize("kv_cache_dtype", ["f16", "int8"])
def test_the_budget_counts_the_bytes_that_a_cache_really_takes(tmp_path, kv_cache_dtype):
    engine = Engine(write_tiny(tmp_path, "qwen3", head_dim=128), None, kv_cache_dtype=kv_cache_dtype)
    engine.generate(TEXT[:256], max_tokens=1, speculation="off")
    # Two layers of two heads, each with a key and a value.
    expected = 256 * 8 * {"f16": 2 * 128, "int8": 128 + 4}[kv_cache_dtype]
    assert engine.status.cache_bytes == internals.target(engine).backend.cache_bytes() == expected
