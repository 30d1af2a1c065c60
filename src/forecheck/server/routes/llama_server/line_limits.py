"""llama-server's `n_indent` and `t_max_predict_ms`, with which editors end a completion at a line break."""

import re
import time
from contextlib import aclosing
from dataclasses import replace

from forecheck import Chunk, Stats
from forecheck.server.routes.handler import Stream


async def stop_at_line(stream: Stream, indent: int, seconds: float, is_lossy: bool) -> Stream:
    """Ends the stream before a line indented less than `indent`, or at the first line break after `seconds`."""
    outdented = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t\r\n])" if indent else "(?!)")
    started, first_at, line, chunks = time.perf_counter(), 0.0, "", list[Chunk]()
    async with aclosing(stream):
        async for chunk in stream:
            now, text = time.perf_counter(), line + chunk.text
            first_at, cut = first_at or now, outdented.search(text)
            chunks.append(chunk)
            if cut or (seconds and "\n" in chunk.text and now - first_at > seconds):
                stats = chunk.stats or _stats_from(chunks, first_at - started, now - first_at, is_lossy)
                kept = text[len(line) : cut.end()] if cut else chunk.text
                yield replace(chunk, text=kept, finish_reason="length", stop_reason=None, stats=stats)
                return
            line = text[max(0, text.rfind("\n")) :]
            yield chunk


def _stats_from(chunks: list[Chunk], prefill_seconds: float, decode_seconds: float, is_lossy: bool) -> Stats:
    """Rebuilds an answer's statistics from its chunks, since the engine gives none for a stream closed early."""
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
