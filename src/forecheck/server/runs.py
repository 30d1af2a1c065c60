"""Joins neighbouring tokens of one kind, so that a pass's tokens go out as one event."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from forecheck import Chunk

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Run:
    kind: Kind | None  # None if these tokens have released nothing yet
    text: str = ""
    call: int | None = None  # which tool call
    name: str | None = None  # of the tool, where a call begins
    chunks: list[Chunk] = field(default_factory=list)

    def continues(self, earlier: "Run") -> bool:
        return (self.kind, self.call) == (earlier.kind, earlier.call)


def runs_of(chunks: Iterable[Chunk]) -> list[Run]:
    """Every chunk belongs to one run: that of its text, if it also adds to another."""
    runs = [Run(None)]
    for chunk in chunks:
        owner = None
        for piece in _pieces(chunk):
            last = runs[-1]
            if last.kind is None:
                piece.chunks, runs[-1] = last.chunks, piece
            elif piece.continues(last):
                last.text += piece.text
            else:
                runs.append(piece)
            if piece.kind == "text":
                owner = runs[-1]
        (owner or runs[-1]).chunks.append(chunk)
    return runs


def _pieces(chunk: Chunk) -> Iterator[Run]:
    if chunk.reasoning:
        yield Run("reasoning", chunk.reasoning)
    if chunk.text:
        yield Run("text", chunk.text)
    for part in chunk.tool_calls:
        yield Run("call", part.arguments, part.index, part.name)
