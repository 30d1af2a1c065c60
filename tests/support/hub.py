"""A stand-in for the Hugging Face Hub on loopback, for the real client."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

_UNWANTED = ["pytorch_model.bin", "modeling_llama.py", "consolidated.safetensors", "onnx/config.json", "README.md"]


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


def _tag(name, data, is_mirror):
    """Large files are known by their SHA-256, and the rest by Git's hash, or on a mirror by their SHA-1."""
    if name.endswith((".gguf", ".safetensors")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(data if is_mirror else b"blob %d\0" % len(data) + data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    """Has owner/open and owner/gated, in any letter case. `files` are those of main, and `branches` has the others."""

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.is_down:
            return self.answer(503, b"")
        if failure := next((each for each in hub.failures if re.search(each[0], f"{self.command} {path}")), None):
            hub.failures.remove(failure)
            return self.answer(failure[1], b"", *failure[2:])
        if not (found := re.search(r"/owner/(open|gated)[^/]*/(?:tree|resolve)/([^/]+)/?(.*)", path, re.IGNORECASE)):
            return self.answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        repository, revision, name = map(unquote, found.groups())
        revisions = hub.branches | {"main": hub.files}
        files = (revisions | {commit_of(each): each for each in revisions.values()}).get(revision)
        if hub.is_mirror and (path.startswith("/api/") or name not in files):
            return self.answer(404, b"")
        if files is None:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if path.startswith("/api/"):
            entries = [{"type": "file", "path": key, "size": len(data), "oid": "0"} for key, data in files.items()]
            return self.answer(200, json.dumps(entries).encode())
        if repository == "gated":
            return self.answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        hub.fetched.add(name)
        headers = {"X-Repo-Commit": commit_of(files), "ETag": _tag(name, files[name], hub.is_mirror)}
        return self.send_file(name, files[name], headers)

    do_HEAD = do_GET

    def send_file(self, name, data, headers):
        hub, is_weights = self.server, self.command == "GET" and name.endswith((".gguf", ".safetensors"))
        start = int(re.match(r"bytes=(\d+)-", self.headers.get("Range", "bytes=0-"))[1]) if hub.takes_ranges else 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if is_weights:
            hub.sent.append((name, start))
            data = bytes(len(data)) if hub.corrupts else data
        if name in hub.spoilt:
            data = data[::-1]
        self.answer(206 if start else 200, data[start:], headers, hub.stalls_at if is_weights else None)

    def answer(self, status, body, headers=None, stalls_at=None):
        self.server.requests += 1
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:stalls_at])
        if stalls_at is not None:
            self.server.stalled.set()
            self.server.closing.wait(120)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    is_mirror = is_down = corrupts = False
    takes_ranges, stalls_at, requests = True, None, 0

    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.files, self.branches = self.model | dict.fromkeys(_UNWANTED, b"unwanted"), {}
        self.fetched, self.sent = set(), []
        self.spoilt = set()  # the files whose content arrives wrong
        self.failures = []  # each answers one request: a pattern for "METHOD /path", a status, and any headers
        self.stalled, self.closing = threading.Event(), threading.Event()
        self.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(home)}
        self.variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}

    def connect(self, monkeypatch):
        """Points this process's client here. Returns the list that takes the client's waits, which pass at once."""
        endpoint, waits = self.variables["HF_ENDPOINT"], []
        settings = {"ENDPOINT": endpoint, "HF_HUB_CACHE": f"{self.variables['HF_HOME']}/hub", "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for module in ("huggingface_hub.utils._http", "forecheck.checkpoints.hub"):
            monkeypatch.setattr(f"{module}.time", SimpleNamespace(sleep=waits.append))
        return waits

    def start(self, *arguments, largest_file=None, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= self.variables | variables
        command = [sys.executable, "-m", "forecheck", *arguments]
        if largest_file is not None:
            command = ["sh", "-c", f'ulimit -f {largest_file // 512} && exec "$@"', "sh", *command]
            environment["PYTHONDONTWRITEBYTECODE"] = "1"  # Python would keep a file that the limit cut short.
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def run(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        output, messages = process.communicate(timeout=120)
        assert "Traceback" not in messages, messages
        return subprocess.CompletedProcess(process.args, process.returncode, output, messages)

    def generate(self, model, **variables):
        return self.run("generate", "hi", "--model", model, "--max-tokens", "2", "--json", **variables)


@contextlib.contextmanager
def serving_hub(folder, home):
    with Hub(folder, home) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
