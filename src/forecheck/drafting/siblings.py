"""Which small model drafts for which family."""

from typing import NamedTuple

from forecheck.backends.protocol import Outline
from forecheck.checkpoints.checkpoint import Checkpoint
from forecheck.errors import ModelError

# A draft with more than this share of the target's parameters costs more than it saves.
_LARGEST_SHARE = 0.2


class Family(NamedTuple):
    """A family is known by its architecture and tokenizer, so folders and fine-tunes are known too."""

    architecture: str
    marker: tuple[str, int]  # a token, and its id in this family
    chat_draft: str
    base_draft: str
    draft_parameters: float


FAMILIES = (
    Family("llama", ("<repo_name>", 3), "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M", 135e6),
    Family("llama", ("<|eot_id|>", 128009), "meta-llama/Llama-3.2-1B-Instruct", "meta-llama/Llama-3.2-1B", 1.24e9),
    Family("qwen2", ("<|im_end|>", 151645), "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B", 494e6),
    Family("qwen3", ("<|im_end|>", 151645), "Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B-Base", 596e6),
    Family("gemma3_text", ("<end_of_turn>", 106), "google/gemma-3-270m-it", "google/gemma-3-270m", 268e6),
    Family("gpt2", ("<|endoftext|>", 50256), "distilbert/distilgpt2", "distilbert/distilgpt2", 82e6),
)


def pick_sibling(target: Checkpoint, outline: Outline) -> str:
    """The Hub id of a draft for `target`. The error says why there is none."""
    for family in FAMILIES:
        spelling, token = family.marker
        if outline.architecture == family.architecture and target.tokenizer.token_to_id(spelling) == token:
            draft = family.chat_draft if target.chat_template else family.base_draft
            if family.draft_parameters > _LARGEST_SHARE * outline.parameters:
                raise ModelError("This model's family has no member small enough to draft for it.")
            return draft
    raise ModelError("No draft is known for this model's family. Name one that has the same tokenizer.")
