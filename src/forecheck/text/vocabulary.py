"""Checks whether two tokenizers give the same text the same ids."""

import re

from tokenizers import Tokenizer

_PLACEHOLDER = re.compile(r"<\|reserved_special_token_\d+\|>|<unused\d+>|<SPECIAL_\d+>|\[control_\d+\]")


def have_same_ids(target: Tokenizer, draft: Tokenizer) -> bool:
    """Whether a draft can read the target's tokens as they are.

    Either may have extra ids at the end. Releases of one family also rename their reserved
    tokens, which does no harm so long as no spelling moves to another id. A numbered
    placeholder means nothing, so it may move: Llama 3.1 renumbers those of Llama 3.
    """
    reserved = target.get_added_tokens_decoder().keys() & draft.get_added_tokens_decoder().keys()
    # Listing a vocabulary is slow, and unrelated ones differ at once.
    if any(_differ(target, draft, token) for token in range(512) if token not in reserved):
        return False
    target_ids, draft_ids = target.get_vocab(), draft.get_vocab()
    if target_ids == draft_ids:
        return True
    return all(
        token in reserved
        and not _has_moved(target.id_to_token(token), draft_ids)
        and not _has_moved(draft.id_to_token(token), target_ids)
        for token in range(max(target_ids.values()) + 1)
        if _differ(target, draft, token)
    )


def _differ(target: Tokenizer, draft: Tokenizer, token: int) -> bool:
    return len({target.id_to_token(token), draft.id_to_token(token)} - {None}) == 2


def _has_moved(spelling: str | None, other_ids: dict[str, int]) -> bool:
    return spelling is not None and spelling in other_ids and not _PLACEHOLDER.fullmatch(spelling)
