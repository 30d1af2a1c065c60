"""Tiny random checkpoints, written by transformers."""

import json
import shutil

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"

SPECIALS = ["<s>", "<|turn|>", "<|end|>", "<|other_end|>"]
END, OTHER_END = 2, 3
MERGES = [("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o"), ("Ġ", "w"), ("o", "r"), ("Ġw", "or"), ("l", "d")]
VOCAB_SIZE = len(SPECIALS) + 256 + len(MERGES)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

logging.disable_progress_bar()


def byte_tokenizer():
    spellings = SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in MERGES]
    tokenizer = Tokenizer(models.BPE({spelling: i for i, spelling in enumerate(spellings)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def write_tiny(folder, *, disturbance=0.0, seed=0, dtype=torch.float32, shard_size="1GB", **settings):
    defaults = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": 0,
        "eos_token_id": [END, OTHER_END],
    }
    model = LlamaForCausalLM(LlamaConfig(**defaults | settings))
    weights, noise = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed + 1)
    for name, parameter in model.named_parameters():
        # Norms start at 1, which would hide a mistake in them. A larger head makes the model decisive.
        values = torch.randn(parameter.shape, generator=weights)
        values += disturbance * torch.randn(parameter.shape, generator=noise)
        gain = 3 if "lm_head" in name or "embed" in name else 1
        parameter.data = 1 + 0.3 * values if "norm" in name else gain * values / parameter.shape[-1] ** 0.5
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_settings = {"bos_token": "<s>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_settings))
    return folder


def edited_copy(source, folder, file="config.json", **changes):
    """A copy of a checkpoint with some keys of one JSON file changed."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder
