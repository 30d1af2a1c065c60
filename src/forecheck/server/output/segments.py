"""Groups consecutive chunks into segments of reasoning, text or one tool call, so that each is sent as one event."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from forecheck import Chunk

SegmentKind = Literal["reasoning", "text", "call"]


@dataclass
class Segment:
    kind: SegmentKind | None  # None while the chunks have produced no output, as when they may begin a stop string
    text: str = ""
    call: int | None = None  # the tool call's index
    name: str | None = None  # the tool's name, only in a call's first segment
    chunks: list[Chunk] = field(default_factory=list)

    def continues(self, earlier: "Segment") -> bool:
        return (self.kind, self.call) == (earlier.kind, earlier.call)


def segments_of(chunks: Iterable[Chunk]) -> list[Segment]:
    """Each chunk is listed in exactly one segment. A chunk that adds to several is listed with its text."""
    segments = [Segment(None)]
    for chunk in chunks:
        owner = None
        for piece in _pieces(chunk):
            last = segments[-1]
            if last.kind is None:
                piece.chunks, segments[-1] = last.chunks, piece
            elif piece.continues(last):
                last.text += piece.text
            else:
                segments.append(piece)
            if piece.kind == "text":
                owner = segments[-1]
        (owner or segments[-1]).chunks.append(chunk)
    return segments


def _pieces(chunk: Chunk) -> Iterator[Segment]:
    if chunk.reasoning:
        yield Segment("reasoning", chunk.reasoning)
    if chunk.text:
        yield Segment("text", chunk.text)
    for part in chunk.tool_calls:
        yield Segment("call", part.arguments, part.index, part.name)
