"""A file for each architecture, which records one pass of it into a graph."""

from forecheck.backends.native.architectures.base import Architecture
from forecheck.backends.native.architectures.gemma3 import Gemma3
from forecheck.backends.native.architectures.gpt2 import GPT2
from forecheck.backends.native.architectures.llama import Llama
from forecheck.backends.native.architectures.mistral import Mistral
from forecheck.backends.native.architectures.qwen2 import Qwen2
from forecheck.backends.native.architectures.qwen3 import Qwen3

ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
}
