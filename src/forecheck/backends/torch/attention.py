"""The attention function that a model gets in place of transformers' `sdpa`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "forecheck"


def replace_sdpa(model: PreTrainedModel) -> None:
    """Does nothing to a model whose attention is its own code, or needs more than `sdpa` can do."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():  # type: ignore[no-untyped-call]
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)


def uses_sdpa(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation in ("sdpa", _NAME)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """From [1, heads, rows or slots, head size] to [1, rows, heads, head size]. With no mask, rows see every slot."""
    sdpa, kv_heads = torch.nn.functional.scaled_dot_product_attention, key.shape[1]
    if mask is None:
        return sdpa(query, key, value, scale=scale, enable_gqa=True).transpose(1, 2)
    # No fused kernel takes both a mask and grouped queries, so transformers copies the keys and values for each query
    # head. Here each KV head is one item of a batch, and its query heads share it through a stride of 0.
    grouped = torch.unflatten(query[0], 0, (kv_heads, -1))
    key, value = (states.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for states in (key, value))
    return sdpa(grouped, key, value, mask, scale=scale).permute(2, 0, 1, 3).flatten(1, 2)[None]


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attend_instead: Callable[[Tensor, Tensor, Tensor, Tensor, float | None], Tensor] = attend,
    **options: Any,
) -> tuple[Tensor, None]:
    """A model hands its unknown arguments down to here, which is how its caller can set `attend_instead`."""
    has_extras = any(options.get(name) is not None for name in ("position_bias", "softcap"))
    if attention_mask is None or attention_mask.shape[1] > 1 or has_extras:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return attend_instead(query, key, value, attention_mask, options.get("scaling")).contiguous(), None
