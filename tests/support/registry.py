"""A stand-in for Ollama's registry on loopback, written from what Ollama's client sends and expects.

That is `server/images.go`, `server/download.go` and `server/auth.go` in Ollama's source. Unlike that client, ours does
not sign its request for a token, and the stand-in does not ask for a signature.
"""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def image_of(**layers):
    """A manifest and its blobs by digest. Each layer is bytes, text, or a value to write as JSON."""
    entries, blobs = {}, {}
    for kind, value in ({"config": {"model_format": "gguf"}} | layers).items():
        data = value if isinstance(value, bytes) else (value if isinstance(value, str) else json.dumps(value)).encode()
        blobs[digest := digest_of(data)] = data
        entries[kind] = {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest, "size": len(data)}
    config = entries.pop("config") | {"mediaType": "application/vnd.docker.container.image.v1+json"}
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": [*entries.values()]}
    return json.dumps(manifest).encode(), blobs


class _Handler(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", headers=None, cut_at=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[:cut_at])

    def log_message(self, *arguments):
        pass


class _RegistryHandler(_Handler):
    def do_GET(self):
        registry, url = self.server.registry, urlsplit(self.path)
        registry.asked.append(url.path)
        if url.path == "/token":
            query = parse_qs(url.query)
            assert query.keys() == {"service", "scope", "ts", "nonce"}
            return self.answer(200, json.dumps({"token": query["scope"][0]}).encode())
        repository, kind, reference = re.fullmatch("/v2/(.+)/(manifests|blobs)/(.+)", url.path).groups()
        scope = f"repository:{repository}:pull"
        if self.headers["Authorization"] != f"Bearer {scope}" or repository in registry.private:
            challenge = f'Bearer realm="{registry.realm}/token",service="ollama.com",scope="{scope}"'
            return self.answer(401, b'{"errors": [{"code": "UNAUTHORIZED"}]}', {"WWW-Authenticate": challenge})
        if registry.failures:
            return self.answer(registry.failures.pop(), b"\x1b[2Jbusy")
        if kind == "blobs" and reference in registry.blobs:
            return self.answer(307, headers={"Location": f"{registry.storage}/{reference}"})
        if self.headers["Accept"] == MANIFEST_TYPE and (found := registry.manifests.get(f"{repository}:{reference}")):
            return self.answer(200, found, {"Content-Type": MANIFEST_TYPE})
        return self.answer(404, b'{"errors": [{"code": "MANIFEST_UNKNOWN"}]}')


class _StorageHandler(_Handler):
    """The second host, which holds the blobs. As a signed URL does, it refuses a request that also has a token."""

    def do_GET(self):
        registry, digest = self.server.registry, self.path[1:]
        if "Authorization" in self.headers:
            return self.answer(400)
        data = registry.blobs[digest]
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        registry.ranges.append((digest, first, last + 1))
        cut_at = registry.cuts.pop() if registry.cuts and last + 1 == len(data) > registry.cuts[-1] else None
        if not registry.takes_ranges:
            return self.answer(200, data, cut_at=cut_at)
        return self.answer(206, data[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, cut_at)


class Registry:
    takes_ranges = True

    def __init__(self, address, storage):
        self.address, self.realm, self.storage = address, address, storage
        self.manifests, self.blobs, self.private = {}, {}, set()
        self.asked = []  # the path of each request to the registry
        self.ranges = []  # the digest, first byte and end of each request to the storage
        self.failures = []  # statuses, of which each answers one request
        self.cuts = []  # byte counts, after each of which one download loses its connection

    def publish(self, name, **layers):
        self.manifests[name], blobs = image_of(**layers)
        self.blobs |= blobs


@contextlib.contextmanager
def serving_registry():
    with contextlib.ExitStack() as stack:
        handlers = (_RegistryHandler, _StorageHandler)
        servers = [stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), each)) for each in handlers]
        registry = Registry(*(f"http://127.0.0.1:{server.server_port}" for server in servers))
        for server in servers:
            server.registry = registry
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
        yield registry
