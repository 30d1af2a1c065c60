"""Picks the small model that drafts for a target's family."""

from forecheck.backends.protocol import Outline
from forecheck.errors import ModelError
from forecheck.models.architectures import find_architecture
from forecheck.models.checkpoint import Checkpoint

# A draft with more than this share of the target's parameters costs more than it saves.
_LARGEST_SHARE = 0.2


def pick_sibling(target: Checkpoint, outline: Outline) -> str:
    """The Hub id of a draft for `target`. The error says why there is none."""
    architecture = find_architecture({"model_type": outline.model_type})
    for sibling in architecture.siblings if architecture else ():
        spelling, token = sibling.marker
        if target.tokenizer.token_to_id(spelling) == token:
            if sibling.parameters > _LARGEST_SHARE * outline.parameters:
                raise ModelError("This model's family has no member small enough to draft for it.")
            return sibling.chat if target.chat_template else sibling.base
    raise ModelError("No draft is known for this model's family. Name one that has the same tokenizer.")
