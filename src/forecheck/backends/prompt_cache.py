"""One model's KV cache on disk, so that a long prompt is not read again after a restart.

A page's file is named by a hash of the tokens up to its end, so texts share the files of a common prefix. Sliding and
recurrent layers can resume only at a snapshot, whose windows and states are in one more file: its tail.
"""

import functools
import hashlib
import itertools
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecheck import _core
from forecheck.backends.cache_spec import PAGE_TOKENS, CacheSpec
from forecheck.backends.disk_store import DiskStore
from forecheck.backends.native import NativeBackend
from forecheck.backends.sequence_cache import SequenceCache
from forecheck.checkpoints.tensors import Tensor
from forecheck.errors import CacheMemoryError

FORMAT_VERSION = 1
# A token is read from disk at least this many times faster than it is computed.
_SPEED_UP = 100
_TAIL = re.compile(r"\w+\.(\d{1,8})\.\w+\.(\d{1,8})\.tail\.kv", re.ASCII)


def model_key(tensors: Sequence[Tensor], *settings: object) -> str | None:
    """Changes with the code, the weights' files and the `settings`. None if a file has gone."""
    places = [(tensor.name, tensor.offset, tensor.format, tensor.shape) for tensor in tensors]
    try:
        stats = [path.stat() for path in sorted({tensor.path for tensor in tensors})]
    except OSError:
        return None
    # A file's change time cannot be set back.
    files = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in stats]
    return hashlib.sha256(repr((FORMAT_VERSION, _code(), files, places, settings)).encode()).hexdigest()[:16]


@functools.cache
def _code() -> list[object]:
    paths = Path(_core.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = map(metadata.version, ("forecheck", "gguf", "numpy"))
    return [*versions, *(hashlib.sha256(path.read_bytes()).digest() for path in paths)]


class _Tail(NamedTuple):
    length: int
    min_restorable_length: int
    name: str


class PromptCache:
    def __init__(self, store: DiskStore, key: str, backend: NativeBackend, spec: CacheSpec) -> None:
        self._store, self._key, self._backend = store, key, backend
        self._needs_tail = not spec.keeps_all_tokens
        self._has_pages = any(group.bytes_per_token and not group.window for group in spec.groups)

    def save(self, text: SequenceCache) -> None:
        if len(text.tokens) >= PAGE_TOKENS:
            self._backend.keep(text.sequence, len(text.tokens))
            self._store.write(self._files(text, text.tokens, text.min_restorable_length))

    def matched(self, tokens: list[int], salt: str | None) -> int:
        """How many of the tokens have their pages on disk."""
        names = self._page_names(tokens, salt)
        return PAGE_TOKENS * sum(1 for _ in itertools.takewhile(self._store.__contains__, names))

    def restore(self, text: SequenceCache, tokens: list[int], rival: int) -> bool:
        """Fills an empty text with a prefix of `tokens`, if there is one that is worth more than `rival` of them."""
        salt = text.salt
        limit, tails = len(tokens), self._tails(tokens, salt)
        if tails:
            # The first may end a system prompt. It is in use even where memory serves it.
            self._store.touch([*self._page_names(tokens[: tails[-1].length], salt), tails[0].name, tails[-1].name])
            # The conversation has passed these. The one before the last still serves an edit.
            self._store.demote([tail.name for tail in tails[1:-2]])
        while True:
            length, floor = self._longest(tokens[:limit], salt, tails)
            if length <= rival + length // _SPEED_UP:
                return False
            try:
                self._backend.allocate(text.sequence, length, floor)
            except CacheMemoryError:
                return False
            # All are read even if one fails, so that every damaged one is found and written again.
            read = list(itertools.starmap(self._store.read, self._files(text, tokens[:length], floor).items()))
            if all(read):
                text.tokens, text.min_restorable_length = tokens[:length], floor
                return True
            text.clear()
            limit = min(length - 1, self._reach(tokens, salt))
            self._store.delete(tail.name for tail in tails if limit < tail.length < length)  # They cannot be checked.

    def demote(self, text: SequenceCache, shared: int) -> None:
        """Makes the files of a dead branch, which begins after `shared` tokens of the text, the first to go."""
        pages = list(self._page_names(text.tokens, text.salt))[shared // PAGE_TOKENS :]
        tails = [tail.name for tail in self._tails(text.tokens, text.salt) if tail.length > shared]
        self._store.demote([*pages, *tails])

    def flush(self) -> None:
        self._store.flush()

    def clear(self) -> None:
        self._store.clear()

    def _tails(self, tokens: list[int], salt: str | None) -> list[_Tail]:
        """Those on disk that end a prefix of the tokens, the shortest first."""
        names = self._store.names(f"{self._salted_key(salt)}.*.tail.kv") if self._needs_tail else []
        tails = sorted(_Tail(int(tail[1]), int(tail[2]), tail[0]) for tail in map(_TAIL.fullmatch, names) if tail)
        ids = array("i", tokens)
        return [
            tail
            for tail in tails
            if tail.min_restorable_length <= tail.length <= len(ids)
            and tail.name == self._tail_name(ids[: tail.length], salt, tail.min_restorable_length)
        ]

    def _reach(self, tokens: list[int], salt: str | None) -> int:
        """The longest prefix that lacks no full page."""
        return min(len(tokens), self.matched(tokens, salt) + PAGE_TOKENS - 1) if self._has_pages else len(tokens)

    def _longest(self, tokens: list[int], salt: str | None, tails: Iterable[_Tail]) -> tuple[int, int]:
        """The length and the floor of the longest prefix that has all its files."""
        if not self._needs_tail:
            return self.matched(tokens, salt), 0
        reach = self._reach(tokens, salt)
        return max(
            ((tail.length, tail.min_restorable_length) for tail in tails if tail.length <= reach), default=(0, 0)
        )

    def _files(self, text: SequenceCache, tokens: list[int], floor: int) -> dict[str, list[NDArray[np.uint8]]]:
        """A text's memory, by the file that holds it."""
        names = list(self._page_names(tokens, text.salt))
        files: dict[str, list[NDArray[np.uint8]]] = defaultdict(list)
        tail: list[NDArray[np.uint8]] = []
        for page, is_lasting, block in self._backend.blocks(text.sequence):
            has_own_file = 0 <= page < len(names) and (is_lasting or not self._needs_tail)
            (files[names[page]] if has_own_file else tail).append(block)
        return {**files, self._tail_name(tokens, text.salt, floor): tail} if self._needs_tail else files

    def _page_names(self, tokens: list[int], salt: str | None) -> Iterable[str]:
        key, digest = self._salted_key(salt), hashlib.sha256()
        for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            digest.update(array("i", tokens[end - PAGE_TOKENS : end]))
            yield f"{key}.{end}.{digest.hexdigest()}.kv"

    def _tail_name(self, tokens: Sequence[int], salt: str | None, floor: int) -> str:
        digest = hashlib.sha256(array("i", tokens)).hexdigest()
        return f"{self._salted_key(salt)}.{len(tokens)}.{digest}.{floor}.tail.kv"

    def _salted_key(self, salt: str | None) -> str:
        """Every file's name begins with this, so requests with different salts find none of each other's."""
        return hashlib.sha256(ascii((self._key, salt)).encode()).hexdigest()[:16]
