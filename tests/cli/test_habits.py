"""`run`, `show`, `rm`, `ps` and `stop`."""

import json
import shutil
import socket
from pathlib import Path

import pytest

import forecheck
from support import commands
from support.servers import serving

STORE = Path(__file__).parents[1] / "checkpoints" / "store-version-1"
GREEDY = ["--temperature", "0", "--max-tokens", "8", "--draft", "none"]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("FORECHECK_MODELS", str(shutil.copytree(STORE, tmp_path / "store")))
    return tmp_path / "store"


def test_run_answers_a_prompt_after_piped_input_and_downloads_first(hub):
    answer = hub.run_in_process("run", "owner/open", "hello", "there", *GREEDY)
    expected = hub.run_in_process("generate", "-m", "open", "hello there", *GREEDY)
    assert (answer.returncode, answer.stdout) == (0, expected.stdout)
    assert expected.stdout
    piped, _ = commands.forecheck("run", "owner/open", "there", *GREEDY, stdin=b"hello", **hub.variables)
    assert piped == expected.stdout


def test_run_chats_on_a_terminal(tiny):
    with commands.Terminal("run", tiny, *GREEDY) as terminal:
        terminal.enter("hello")
        assert "8 tokens" in terminal.until("prompt of")


def test_show(hub, store):
    shown = hub.run_in_process("show", "owl:1b").stdout
    assert [line for line in shown.splitlines() if line[0] != " "] == ["Model", "Parameters", "System"]
    assert ["seed", "3"] in map(str.split, shown.splitlines())
    assert hub.run_in_process("show", "owl:1b", "--template").stdout == "{{ .System }}: {{ .Prompt }}?"
    assert json.loads(hub.run_in_process("show", "owl:1b", "--json").stdout)["model"] == "owl:1b"
    next(path for path in store.glob("blobs/*") if path.read_bytes() == b"Owl").write_text("\x1b[2JOwl")
    assert hub.run_in_process("show", "owl:1b").stdout.endswith("System\n  \\x1b[2JOwl\n")
    missing = hub.run_in_process("show", "owner/open")
    assert (missing.returncode, "There is no local model" in missing.stderr, hub.requests) == (2, True, 0)


def test_rm_says_what_goes_and_asks(store):
    blob = next(store.glob("blobs/*"))
    for reply, status in [("", 1), ("y", 0)]:
        assert blob.exists()
        with commands.Terminal("rm", "owl:1b") as terminal:
            assert str(blob) in terminal.until("Delete? [y/N]")
            terminal.type(reply + "\n")
            assert terminal.process.wait(60) == status
    assert not blob.exists()


def test_rm_deletes_nothing_unasked_or_if_one_name_is_refused(hub, store, tmp_path, monkeypatch):
    hub.connect(monkeypatch)
    theirs = shutil.copytree(store, tmp_path / "ollama")
    next(theirs.glob("manifests/*/*/owl")).rename(theirs / "manifests/registry.ollama.ai/library/hawk")
    monkeypatch.setenv("OLLAMA_MODELS", str(theirs))
    for more, message in [([], "Add --yes"), (["hawk:1b", "-y"], "ollama rm"), (["owl:2b", "-y"], "Did you mean")]:
        refused = hub.run_in_process("rm", "owl:1b", *more)
        assert (refused.returncode, message in refused.stderr, len(forecheck.local_models())) == (2, True, 2)
    assert hub.run_in_process("rm", "owl:1b", "--yes").stdout == "Removed owl:1b.\n"
    assert [(each.name, each.runs_as) for each in forecheck.local_models()] == [("hawk:1b", "native")]


def test_ps_and_stop(hub, tiny, sibling, monkeypatch):
    names = ["--name", "owner/first\x1b", "--name", "owner/second"]
    with serving("-m", tiny, "-m", sibling, *names, "--draft", "none", api_key="secret") as server:
        monkeypatch.setenv("FORECHECK_HOST", server.url)
        monkeypatch.delenv("FORECHECK_API_KEY", raising=False)
        assert "needs its API key" in hub.run_in_process("ps").stderr
        monkeypatch.setenv("FORECHECK_API_KEY", "secret other")
        server.ollama.generate("owner/second")
        rows = hub.run_in_process("ps").stdout.splitlines()
        assert [row.split()[0] for row in rows] == ["NAME", "owner/first\\x1b", "owner/second"]
        address = ["--host", "0.0.0.0", "--port", server.url.rpartition(":")[2]]
        assert hub.run_in_process("stop", "second", *address).stderr == "Unloaded owner/second.\n"
        assert [each.model for each in server.ollama.ps().models] == ["owner/first\x1b"]
        assert "second is not loaded" in hub.run_in_process("stop", "second").stderr


def test_ps_without_a_server(hub):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unserved.getsockname()[1]}"
        assert f"No server answers at http://{address} " in hub.run_in_process("ps", "--host", address).stderr


def test_show_does_not_finish_a_download(hub, monkeypatch):
    hub.connect(monkeypatch)
    forecheck.pull("owner/open", None)
    next(Path(hub.variables["HF_HOME"]).rglob("generation_config.json")).unlink()
    before = hub.requests
    assert (hub.run_in_process("show", "owner/open").returncode, hub.requests) == (0, before)


def test_run_names_the_command_for_an_embedding_model(hub):
    refused = hub.run_in_process("run", str(STORE.parents[1] / "converted/pooling/bert.gguf"), "hello")
    assert (refused.returncode, "`forecheck embed`" in refused.stderr) == (2, True)
