"""Ends a completion at a line, as editors ask llama-server to."""

import re
import time
from contextlib import aclosing
from dataclasses import replace

from forecheck import Chunk, Stats
from forecheck.server.exchange import Stream


async def within_lines(stream: Stream, indent: int, seconds: float, is_lossy: bool) -> Stream:
    """It ends before a later line with less `indent`, or with the first line break after so many `seconds`."""
    outdented = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t\r\n])" if indent else "(?!)")
    started, first, line, chunks = time.perf_counter(), 0.0, "", list[Chunk]()
    async with aclosing(stream):
        async for chunk in stream:
            now, text = time.perf_counter(), line + chunk.text
            first, cut = first or now, outdented.search(text)
            chunks.append(chunk)
            if cut or (seconds and "\n" in chunk.text and now - first > seconds):
                stats = chunk.stats or _stats(chunks, first - started, now - first, is_lossy)
                kept = text[len(line) : cut.end()] if cut else chunk.text
                yield replace(chunk, text=kept, finish_reason="length", stop_reason=None, stats=stats)
                return
            line = text[max(0, text.rfind("\n")) :]
            yield chunk


def _stats(chunks: list[Chunk], prefill_seconds: float, decode_seconds: float, is_lossy: bool) -> Stats:
    """The engine gives none for an answer that its reader leaves, so these are what the chunks show."""
    accepted = sum(chunk.origin != "target" for chunk in chunks)
    return Stats(
        prompt_tokens=chunks[0].prompt_tokens,
        cached_tokens=chunks[0].cached_tokens,
        generated_tokens=len(chunks),
        target_passes=len(chunks) - accepted - 1,
        drafted=accepted + sum(len(chunk.discarded) for chunk in chunks),
        accepted=accepted,
        drafted_by={},
        accepted_by={},
        queue_seconds=0,
        prefill_seconds=prefill_seconds,
        decode_seconds=decode_seconds,
        draft_seconds=0,
        lossy=is_lossy,
    )
