"""Requests to the registry of Ollama's library, which speaks the part of Docker's protocol that reads an image."""

import logging
import os
import re
import secrets
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version

import httpx2
from huggingface_hub import constants

from forecheck import network
from forecheck.checkpoints.hub import RETRY_SECONDS, TRANSIENT_STATUSES, as_one_line
from forecheck.checkpoints.remote_file import bytes_between
from forecheck.errors import ModelError

VARIABLE = "FORECHECK_REGISTRY"

_ADDRESS = "https://registry.ollama.ai"
_MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
_MAX_REPLY_BYTES = 4 << 20  # of a manifest, a token or an error
_TIMEOUT = httpx2.Timeout(30, connect=10)

_log = logging.getLogger("forecheck")


class RegistryError(ModelError):
    """A request failed. `status` is None if the registry did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Repository:
    """One model in the registry, such as "library/llama3.2", with all its tags. `name` stands for it in messages."""

    def __init__(self, path: str, name: str) -> None:
        address = os.environ.get(VARIABLE) or _ADDRESS
        if address == "off" or constants.HF_HUB_OFFLINE:
            reason = f"{VARIABLE} is off" if address == "off" else "HF_HUB_OFFLINE is set"
            raise RegistryError(f"Ollama's library was not asked for {name}, since {reason}.")
        if network.is_offline():
            raise RegistryError(f"Ollama's library was not asked for {name}. `forecheck pull {name}` fetches it.")
        if not re.match(r"https?://[^/]", address):
            raise ModelError(f"{VARIABLE} must be off or an address such as {_ADDRESS}, not {address!r}.")
        self._name, self._address = name, f"{address.rstrip('/')}/v2/{path}"
        self._authorization: dict[str, str] = {}
        headers = {"User-Agent": f"forecheck/{version('forecheck')}", "Accept-Encoding": "identity"}
        # Blobs are redirected to another host, to which the client does not pass the token on.
        self._client = httpx2.Client(headers=headers, timeout=_TIMEOUT, follow_redirects=True)
        weakref.finalize(self, self._client.close)

    def manifest(self, tag: str) -> bytes:
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                with self._get(f"manifests/{tag}", {"Accept": _MANIFEST_TYPE}) as reply:
                    return _short_body(reply)
            except RegistryError as failure:
                if failure.status is None:  # A machine that is offline should not wait for retries.
                    raise
                _wait_or_raise(failure, waits)

    def blob(self, digest: str, start: int, end: int) -> Iterator[bytes]:
        """Yields the bytes from `start` to `end`. After a failure it goes on from where it was."""
        waits = iter(RETRY_SECONDS)
        while start < end:
            try:
                with self._get(f"blobs/{digest}", {"Range": f"bytes={start}-{end - 1}"}) as reply:
                    first = start if reply.status_code == 206 else 0
                    for piece in bytes_between(reply.iter_bytes(), start - first, end - first):
                        start += len(piece)
                        # A server that ignores ranges sends it all again, so only one that obeys earns more tries.
                        waits = iter(RETRY_SECONDS) if reply.status_code == 206 else waits
                        yield piece
            except RegistryError as failure:
                _wait_or_raise(failure, waits)
            else:
                if start < end:
                    raise ModelError(f"The registry's {digest} is shorter than the manifest of {self._name} says.")

    @contextmanager
    def _get(self, path: str, headers: dict[str, str]) -> Iterator[httpx2.Response]:
        try:
            for is_last in (False, True):
                with self._client.stream(
                    "GET", f"{self._address}/{path}", headers=headers | self._authorization
                ) as got:
                    if got.is_success:
                        yield got
                        return
                    if got.status_code != 401 or is_last:
                        raise self._refusal(got)
                    self._authorize(got)
        except (httpx2.HTTPError, httpx2.InvalidURL) as cause:
            reason = as_one_line(str(cause)).rstrip(".") or type(cause).__name__
            raise RegistryError(f"Ollama's library could not be reached for {self._name} ({reason}).") from None

    def _authorize(self, refused: httpx2.Response) -> None:
        """Answers a challenge with an anonymous token. As in Ollama, only the registry's own host may issue one."""
        challenge = dict(re.findall(r'(\w+)="([^"]*)"', refused.headers.get("WWW-Authenticate", "")))
        realm, own = httpx2.URL(challenge.get("realm", "")), httpx2.URL(self._address)
        if (realm.scheme, realm.netloc) != (own.scheme, own.netloc):
            raise self._refusal(refused)
        query = {"service": challenge.get("service", ""), "scope": challenge.get("scope", "").split(" ")}
        query |= {"ts": str(int(time.time())), "nonce": secrets.token_urlsafe(16)}
        with closing(self._client.get(realm.copy_merge_params(query))) as reply:
            if not reply.is_success:
                raise self._refusal(reply)
            with suppress(ValueError, LookupError, TypeError):
                if re.fullmatch("[!-~]+", token := reply.json()["token"]):
                    self._authorization = {"Authorization": f"Bearer {token}"}

    def _refusal(self, reply: httpx2.Response) -> RegistryError:
        if (status := reply.status_code) == 404 and "/manifests/" in reply.url.path:
            return RegistryError(f"Ollama's library has no {self._name}.", status)
        said = as_one_line(_short_body(reply).decode(errors="replace"))
        remedy = " For a private model, run `ollama pull`." * (status in (401, 403))
        message = f"Ollama's library answered HTTP {status} for {self._name}.{remedy}"
        return RegistryError(message + f" It says: {said}" * bool(said), status)


def _short_body(reply: httpx2.Response) -> bytes:
    return b"".join(bytes_between(reply.iter_bytes(), 0, _MAX_REPLY_BYTES))


def _wait_or_raise(failure: RegistryError, waits: Iterator[int]) -> None:
    if failure.status not in (None, *TRANSIENT_STATUSES) or (seconds := next(waits, None)) is None:
        raise failure
    _log.warning("%s Trying again in %d s.", failure, seconds)
    time.sleep(seconds)
