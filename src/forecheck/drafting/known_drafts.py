"""The published draft models and heads that `draft="auto"` may choose for a target."""

from forecheck.backends.protocol import ModelShape
from forecheck.errors import ModelError
from forecheck.models.architecture import KnownDraft
from forecheck.models.architectures import find_architecture
from forecheck.models.checkpoint import Checkpoint

# The fallback draft model for any family. It is open and not gated.
GENERAL = KnownDraft("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M", 135e6)
# A draft model with more than this share of the target's active parameters costs more than it saves.
_MAX_PARAMETER_SHARE = 0.2
# Heads of chat models, by (GGUF architecture, width, layers, context). Later releases differ only in the context.
_HEADS = {
    ("gemma4", 1536, 35, 131072): "google/gemma-4-E2B-it-assistant",
    ("gemma4", 2560, 42, 131072): "google/gemma-4-E4B-it-assistant",
    ("gemma4", 3840, 48, 131072): "google/gemma-4-12B-it-assistant",
    ("gemma4", 3840, 48, 262144): "google/gemma-4-12B-it-assistant",
    ("gemma4", 2816, 30, 262144): "google/gemma-4-26B-A4B-it-assistant",
    ("gemma4", 5376, 60, 262144): "google/gemma-4-31B-it-assistant",
    ("qwen3", 2560, 36, 40960): "deepseek-ai/dspark_qwen3_4b_block7",
    ("qwen3", 4096, 36, 40960): "deepseek-ai/dspark_qwen3_8b_block7",
    ("qwen3", 5120, 40, 40960): "deepseek-ai/dspark_qwen3_14b_block7",
    ("qwen35", 2560, 32, 262144): "z-lab/Qwen3.5-4B-DFlash",
    ("qwen35", 4096, 32, 262144): "z-lab/Qwen3.5-9B-DFlash",
    ("gpt-oss", 2880, 24, 131072): "z-lab/gpt-oss-20b-DFlash",
    ("gpt-oss", 2880, 36, 131072): "z-lab/gpt-oss-120b-DFlash",
    ("llama", 4096, 32, 131072): "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3",
}
TOO_SMALL_FOR_A_DRAFT = "This model is so small that no known draft would pay."


def known_head(target: Checkpoint) -> str | None:
    """The Hub id of the head that was trained for a chat model of this shape, if there is one."""
    shape = target.architecture
    found = _HEADS.get((shape.gguf.architecture, shape.hidden_size, len(shape.layers), shape.context))
    return found if target.is_chat_model else None


def known_drafts(target: Checkpoint, shape: ModelShape) -> list[str]:
    """Hub ids of draft models: any of the target's family, then `GENERAL`. Raises ModelError if all are too large."""
    architecture = find_architecture({"model_type": shape.model_type})
    family = architecture.siblings.items() if architecture else ()
    siblings = [draft for (spelling, token), draft in family if target.tokenizer.token_to_id(spelling) == token]
    largest = _MAX_PARAMETER_SHARE * shape.active_parameters
    if not (small := [draft for draft in [*siblings, GENERAL] if draft.parameters <= largest]):
        raise ModelError(TOO_SMALL_FOR_A_DRAFT)
    return list(dict.fromkeys(draft.chat if target.is_chat_model else draft.base for draft in small))
