"""A model that is streamed from disk gives the bits that it gives from memory, or a clear error."""

import errno
import gc
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import gguf
import pytest

from converted.record import HERE as CONVERTED
from forecheck import Engine, ModelError, OptionError, machine, system
from forecheck.backends.cache_spec import MAX_DRAFT_TOKENS
from forecheck.backends.costs import CostTable
from forecheck.backends.streaming import StreamingPlan
from forecheck.models import streaming
from forecheck.models.checkpoint import open_checkpoint
from forecheck.server.errors import to_api_error
from support import internals
from support.commands import forecheck
from support.gguf_files import write_gguf
from support.heads import Pair
from support.models import ARCHITECTURES, SMALL, write_tiny
from support.operations import PATHS, PREQUANTISED_FORMATS
from support.scripts import Replay, outcome
from support.streaming import cache_stats, set_budget, streamed_engine

PROMPT = list(range(5, 60))
OPTIONS = {"seed": 1, "temperature": 1, "max_tokens": 12, "logprobs": 3, "ignore_eos": True}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
# Some weights stay in memory, and then none. Other changes of budget are the same for every architecture.
SHRINKING = (150_000, 0)


def answer(engine, **options):
    engine.clear_cache()
    return outcome(engine.generate(PROMPT, **OPTIONS | options))


def assert_streams_exactly(model, draft=None, budgets=(0, 150_000, 10**9, 0), **arguments):
    expected = answer(Engine(model, None, **arguments), speculation="off")
    with streamed_engine(model, draft, **arguments) as engine:
        for budget in budgets:
            set_budget(engine, budget)
            before = cache_stats(engine).read_bytes
            assert answer(engine) == expected
            assert budget or cache_stats(engine).read_bytes > before


def reader_threads():
    return {thread for thread in threading.enumerate() if thread.name == "forecheck-reader"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose rows are whole blocks of any format, and whose weights outweigh a short KV cache."""
    return write_tiny(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture
def file(wide, tmp_path):
    return write_gguf(wide, tmp_path / "model.gguf", "q8_0")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture(tiny_of, architecture):
    assert_streams_exactly(tiny_of(architecture), budgets=SHRINKING)


@pytest.mark.parametrize("file", sorted(CONVERTED.glob("*.gguf")), ids=lambda path: path.name)
def test_files_of_the_converter(file):
    assert_streams_exactly(file, budgets=SHRINKING)


@pytest.mark.parametrize("path", PATHS)
def test_every_format_on_every_path(wide, tmp_path, monkeypatch, path):
    """Buffers are reused between formats, so a packer that expected zeros would show here."""
    monkeypatch.setenv("FORECHECK_ISA", path)
    formats = [*PREQUANTISED_FORMATS, "q8_0", "q5_0", "q4_0", "bf16", "f16", "f32"]
    formats = [name for name in formats if hasattr(gguf.GGMLQuantizationType, name.upper())]  # that it can write
    for first in range(0, len(formats), 14):  # the matrices of the model's layers
        assert_streams_exactly(write_gguf(wide, tmp_path / f"{first}.gguf", " ".join(formats[first:])))


def test_shards(wide, tmp_path):
    assert_streams_exactly(write_gguf(wide, tmp_path / "model.gguf", "q4_k q6_k", tensors_per_shard=8))


@pytest.mark.parametrize("draft", ["sibling", "foreign", "tiny"])
def test_with_a_draft_model(request, tiny, draft):
    assert_streams_exactly(tiny, request.getfixturevalue(draft))


@pytest.mark.parametrize("kind", ["mtp", "assistant", "dspark"])
def test_with_a_head(tmp_path, kind):
    pair = Pair(tmp_path, kind)
    assert_streams_exactly(pair.model, pair.draft)


def test_a_real_model_within_its_budget(tmp_path):
    """Weights of 270 MB, in a process of their own."""
    script = """if True:
        import json, resource, sys
        from forecheck import system, Engine
        engine = Engine(sys.argv[1], None, weights="bf16", memory_gb=json.loads(sys.argv[2]))
        result = engine.generate("The capital of France is", temperature=0, max_tokens=4, logprobs=1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps([repr(result.logprobs), bool(engine.info.streaming), peak]))
    """
    # A child's peak starts from its parent's, so a shell comes between them.
    runs = (
        ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", script, SMALL, budget] for budget in ("null", "0.08")
    )
    whole, streamed = (json.loads(subprocess.check_output(command)) for command in runs)
    assert streamed[0] == whole[0]
    assert (whole[1], streamed[1]) == (False, True)
    assert streamed[2] < min(80e6 + 250e6, whole[2] - 150e6)


class TestBudget:
    def test_a_model_that_fits_is_not_streamed(self, file):
        before = reader_threads()
        with Engine(file, None, memory_gb=0.01) as engine:
            assert engine.info.streaming is None
            assert reader_threads() <= before

    def test_the_default_is_the_free_memory(self, file, monkeypatch, caplog):
        expected = answer(Engine(file, None))
        monkeypatch.setattr(machine, "available_memory", lambda: (200 << 20) + 1_200_000)
        with Engine(file, None) as engine:
            assert 200_000 < engine.info.streaming.streamed_bytes < 500_000
            assert answer(engine) == expected
        assert "does not fit in the free memory, so it is streamed from disk" in caplog.text

    def test_the_load_line_says_what_to_expect(self, file):
        _, messages = forecheck("generate", "-m", file, "--memory-gb", 0.001, "--max-tokens", 2, "hello")
        assert re.search(r"Streaming 0\.00 GB from disk at [\d.]+ GB/s, which allows [\d.]+ tokens/s", messages)

    def test_weights_make_way_for_the_kv_cache_and_come_back(self, file):
        with Engine(file, None, memory_gb=0.0016, context=512) as engine:
            assert engine.info.streaming.bytes_per_token == 0

            def resident_after(length):
                engine.clear_cache()
                engine.generate([7] * length, max_tokens=3, speculation="off", ignore_eos=True)
                return cache_stats(engine).resident_bytes

            short, long = resident_after(1), resident_after(500)
            assert long < 1_600_000 - engine.status.cache_bytes < short
            assert resident_after(1) > 0.95 * short

    def test_the_same_part_of_a_dense_model_stays_in_memory(self, file):
        with streamed_engine(file, None, budget=900_000) as engine:
            reads = []
            for _ in engine.stream([7], max_tokens=24, speculation="off", ignore_eos=True):
                reads.append(cache_stats(engine).read_bytes)
            streamed = cache_stats(engine).streamed_dense_bytes
        assert 0 < streamed < 0.6 * file.stat().st_size
        assert reads[-1] - reads[3] < 21 * streamed + 20 * 24_000

    def test_experts_in_use_stay_in_memory(self, tmp_path):
        model = write_tiny(tmp_path, "granitemoe", **WIDE, num_local_experts=32, num_experts_per_tok=2)
        with streamed_engine(model, None, budget=8_000_000, read_ahead_bytes=10**6) as engine:
            reads = []
            for prompt in ([7], [7], [7], [99], [99], [99]):
                engine.clear_cache()
                before = cache_stats(engine).read_bytes
                engine.generate(prompt, max_tokens=1)
                reads.append(cache_stats(engine).read_bytes - before)
            assert engine.model_info.weight_bytes > 3 * 8_000_000
        one_expert = 3 * 512 * 256
        assert min(reads[0], reads[3]) > one_expert
        # Only a wrong guess that the pass outran may still be read late.
        assert sum(reads[1:3] + reads[4:]) < 5 * one_expert

    def test_a_named_draft_may_displace_weights_but_a_chosen_one_may_not(self, file, tiny, monkeypatch):
        monkeypatch.setattr("forecheck.engine.loading.draft_search.known_drafts", lambda *_: [str(tiny)])
        fits_alone = {"memory_gb": 0.002, "context": 512}
        assert Engine(file, tiny, **fits_alone).info.streaming
        chosen = Engine(file, "auto", **fits_alone).info
        assert (chosen.draft, chosen.streaming) == (None, None)
        assert Engine(file, "auto", memory_gb=0.0011, context=512).info.draft == str(tiny)
        barely_streamed = Engine(file, "auto", memory_gb=0.00133, context=512).info
        assert "gains more as" in barely_streamed.draft_note

    def test_the_advice_for_too_little_memory_works(self, file):
        with pytest.raises(ModelError, match=r"but 0.0001 GB is allowed. Use a larger memory_gb") as raised:
            Engine(file, None, memory_gb=0.0001)
        needed, context = re.search(r"needs (\S+) GB.*context of at most (\d+)", str(raised.value)).groups()
        assert Engine(file, None, memory_gb=float(needed)).info.context == 512
        assert Engine(file, None, memory_gb=0.0001, context=int(context)).info.streaming

    def test_a_cache_budget_may_displace_weights(self, file):
        assert Engine(file, None, memory_gb=0.002, cache_gb=0.0009).info.streaming

    @pytest.mark.parametrize("value", [0, -1, float("nan"), "1", True])
    def test_bad_values(self, file, value):
        with pytest.raises(OptionError, match="memory_gb"):
            Engine(file, None, memory_gb=value)


def test_a_slow_disk_gets_long_drafts_and_no_trial_passes(file, monkeypatch):
    options = OPTIONS | {"max_tokens": 400}
    expected = Engine(file, None).generate(PROMPT, **options).token_ids
    with streamed_engine(file, None) as engine:
        monkeypatch.setattr(type(internals.target(engine).costs), "disk_seconds", 100.0)
        result = engine.generate(PROMPT, drafter=Replay(PROMPT + expected), **options)
    assert result.token_ids == expected
    assert result.stats.accepted / result.stats.target_passes > MAX_DRAFT_TOKENS


def test_rows_are_not_taken_for_free_before_any_pass_is_timed(file, monkeypatch):
    with streamed_engine(file, None) as engine:
        costs = internals.target(engine).costs
        monkeypatch.setattr(type(costs), "disk_seconds", 0.03)
        table = costs.table([0])
        assert table.is_due(1)
        assert not table.has_timed(2)
        table.record(1, 0.001)
        assert not table.is_due(1)
        assert table.has_timed(2)


def test_the_plan_and_the_backend_take_the_read_buffers_size_from_one_place(file, monkeypatch):
    def weight_budget(buffer_bytes):
        monkeypatch.setattr(StreamingPlan, "read_buffer_bytes", buffer_bytes)
        with Engine(file, None, memory_gb=0.001) as engine:
            return internals.target(engine).backend.budget

    with pytest.raises(ModelError, match="Use a larger memory_gb"):
        weight_budget(10**6)
    assert weight_budget(0) - weight_budget(1000) == 1000


def test_a_model_that_drafts_for_itself_counts_each_wait_once(file, monkeypatch):
    with streamed_engine(file, file) as engine, monkeypatch.context() as patch:
        target, draft = internals.target(engine), internals.draft(engine)
        stats, computed = SimpleNamespace(dense_wait_seconds=50.0, streamed_dense_bytes=10**6), []
        patch.setattr(target.backend.streamer, "cache", SimpleNamespace(stats=lambda: stats))
        patch.setattr(CostTable, "record", lambda table, rows, seconds: computed.append(seconds))

        def draft_step():
            table = draft.costs.table([0])
            stats.dense_wait_seconds += 2
            table.record(1, 2 + 1)

        for _ in range(2):  # The draft proposes before the target's pass, and prefills after it.
            table = target.costs.table([0])
            draft_step()
            stats.dense_wait_seconds += 4
            draft_step()
            table.record(1, 4 + 3)
    assert computed == [1, 1, 3] * 2


class TestDisk:
    @pytest.mark.parametrize("change", ["rewrite", "replace", "truncate", "delete"])
    def test_a_file_that_changes(self, file, tmp_path, change):
        other = write_gguf(write_tiny(tmp_path / "other", seed=1, **WIDE), tmp_path / "other.gguf", "q8_0")
        with streamed_engine(file, None) as engine:
            expected = engine.generate(PROMPT, **OPTIONS).token_ids
            stream = engine.stream(PROMPT, speculation="off", **OPTIONS)
            tokens = [next(stream).token_id]
            {
                "rewrite": lambda: shutil.copyfile(other, file),
                "replace": lambda: other.replace(file),
                "truncate": lambda: os.truncate(file, 100_000),
                "delete": file.unlink,
            }[change]()
            with pytest.raises(ModelError, match=r"model\.gguf changed while it was being read"):
                tokens.extend(chunk.token_id for chunk in stream)
            assert tokens == expected[: len(tokens)]
            with pytest.raises(ModelError, match="changed"):
                engine.generate(PROMPT, **OPTIONS)

    def test_a_hole_is_found_before_any_token(self, file):
        data = bytearray(file.read_bytes())
        start = len(data) * 20 // 100  # between two of the samples that opening takes
        data[start : start + 30_001] = bytes(30_001)
        file.write_bytes(data)
        with streamed_engine(file, None) as engine:
            for _ in range(2):
                with pytest.raises(ModelError, match="unfinished download"):
                    next(engine.stream(PROMPT, **OPTIONS))

    def test_a_hole_at_the_end_of_an_embeddings_chunk(self, tmp_path):
        path = write_tiny(tmp_path, **WIDE, vocab_size=4096, tie_word_embeddings=False) / "model.safetensors"
        table = open_checkpoint(str(tmp_path)).tensors().find("model.embed_tokens.weight")
        with path.open("r+b") as opened:
            opened.seek(table.offset + 63 * table.row_bytes + 500)
            opened.write(bytes(70_000))
        with streamed_engine(tmp_path, None) as engine, pytest.raises(ModelError, match="unfinished download"):
            engine.generate([5, 63], max_tokens=1)

    def test_a_relative_path_outlives_the_working_directory(self, file, monkeypatch):
        monkeypatch.chdir(file.parent)
        with streamed_engine(f"./{file.name}", None) as engine:
            expected = answer(engine)
            monkeypatch.chdir(file.parent.parent)
            assert answer(engine) == expected

    def test_a_client_is_not_told_the_files_path(self, file, caplog):
        with streamed_engine(file, None) as engine, pytest.raises(ModelError) as raised:
            file.unlink()
            answer(engine)
        assert file.name not in str(to_api_error(raised.value))
        assert f"{file} changed" in caplog.text

    def test_a_failing_disk_that_recovers(self, file, monkeypatch):
        def fail(*arguments):
            raise OSError(errno.EIO, "Input/output error")

        with streamed_engine(file, None) as engine:
            expected = answer(engine)
            with monkeypatch.context() as patch:
                patch.setattr(system, "read_into", fail)
                with pytest.raises(ModelError, match=r"Cannot read .*model\.gguf: Input/output error"):
                    answer(engine)
            assert answer(engine) == expected

    def test_a_disk_that_stops_answering(self, file, monkeypatch):
        is_awake, real = threading.Event(), system.read_into
        with streamed_engine(file, None) as engine:
            expected = answer(engine)
        monkeypatch.setattr(streaming, "_TIMEOUT_SECONDS", 2)
        with streamed_engine(file, None) as engine:
            monkeypatch.setattr(system, "read_into", lambda *arguments: is_awake.wait(60) and real(*arguments))
            with pytest.raises(ModelError, match="has stopped answering"):
                answer(engine)
            reads = cache_stats(engine).read_bytes
            is_awake.set()
            while cache_stats(engine).read_bytes == reads:
                time.sleep(0.01)
            assert answer(engine) == expected

    @pytest.mark.skipif(sys.platform != "linux", reason="O_DIRECT is Linux's")
    @pytest.mark.parametrize("refused", ["flag", "read"])
    def test_without_direct_reads(self, file, monkeypatch, refused):
        direct, refusals, real_read = set(), [], os.preadv

        def refuse():
            refusals.append(True)
            raise OSError(errno.EINVAL, "Invalid argument")

        def set_flags(descriptor, command, flags):
            if flags & os.O_DIRECT and refused == "flag":
                refuse()
            (direct.add if flags & os.O_DIRECT else direct.discard)(descriptor)

        fake = SimpleNamespace(fcntl=set_flags, F_SETFL=system.fcntl.F_SETFL)
        monkeypatch.setattr("forecheck.system.posix.fcntl", fake)
        monkeypatch.setattr(os, "preadv", lambda fd, *rest: refuse() if fd in direct else real_read(fd, *rest))
        assert_streams_exactly(file)
        assert refusals


@pytest.mark.parametrize("is_closed", [True, False])
def test_the_readers_end_with_the_engine(file, is_closed):
    before, engine = reader_threads(), streamed_engine(file, None)
    answer(engine)
    readers, worker = reader_threads() - before, internals.worker_thread(engine)
    if is_closed:
        engine.close()
    else:
        del engine
        if worker:
            worker.join(30)
        gc.collect()
    assert readers
    assert not any(reader.is_alive() for reader in readers)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_told_to_load_its_own(file):
    with streamed_engine(file, None) as engine:
        expected = answer(engine)
        if not (child := os.fork()):
            try:
                answer(engine)
            except ModelError as error:
                engine.close()
                os._exit(0 if "forked process" in str(error) else 2)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert answer(engine) == expected
