"""Reports the progress of downloads to the callback of `pull`, through the many layers that may start one."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Progress = Callable[[str, int, int], object]  # takes a file's name or digest, its bytes so far, and its size

_callback = ContextVar[Progress | None]("progress", default=None)


class _Stopped(BaseException):
    """Carries the callback's exception past the handlers that would retry, reword it or try another draft."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def reporting_to(callback: Progress | None) -> Iterator[None]:
    token = _callback.set(callback)
    try:
        yield
    except _Stopped as stopped:
        raise stopped.error from stopped.error.__cause__
    finally:
        _callback.reset(token)


def has_callback() -> bool:
    """Whether a callback takes the place of the progress bars."""
    return _callback.get() is not None


def report(name: str, completed: int, total: int) -> None:
    if callback := _callback.get():
        try:
            callback(name, completed, total)
        except Exception as error:
            raise _Stopped(error) from None


class PartialFile(io.BufferedWriter):
    """A download's file, open for appending. Each write is reported once it is made, so stopping loses nothing."""

    def __init__(self, path: Path, name: str, total: int) -> None:
        super().__init__(io.FileIO(path, "ab"))
        self._name, self._total = name, total

    def write(self, data: "ReadableBuffer", /) -> int:
        count = super().write(data)
        report(self._name, self.tell(), max(self._total, self.tell()))
        return count
