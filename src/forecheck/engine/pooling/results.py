"""What `Engine.embed` and `Engine.rerank` return."""

from dataclasses import dataclass

from forecheck.checkpoints.tensors import Floats


@dataclass(frozen=True, kw_only=True, eq=False)
class Embeddings:
    vectors: Floats  # [texts, dimensions]
    prompt_tokens: int  # of all the texts together
    truncated: list[int]  # the indices of the texts that were cut short


@dataclass(frozen=True, kw_only=True)
class RankedDocument:
    index: int  # among the documents as they were given
    score: float  # higher for a more relevant document
    document: str
    prompt_tokens: int  # of the query and this document together
    is_truncated: bool
