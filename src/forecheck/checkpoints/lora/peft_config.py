"""Reads PEFT's adapter_config.json. A setting that changes the arithmetic is applied, or refused by name."""

import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from forecheck import checks
from forecheck.checkpoints.adapters import CONFIG, MERGE_REMEDY
from forecheck.errors import ModelError, OptionError

_APPLIED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"}
# These only decide which tensors the file holds, and how they lie in the base. The factors are the same either way.
_SHOWN_BY_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"}
_SHOWN_BY_TENSORS |= {"bias", "lora_bias", "fan_in_fan_out", "ensure_weight_tying"}
_DESCRIPTIVE = {"base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"}
_FOR_TRAINING = {"lora_dropout", "eva_config", "velora_config", "runtime_config", "megatron_config", "megatron_core"}
_FOR_TRAINING |= {"qalora_group_size"}
# Any other initialisation, such as PiSSA's, moves a part of the base's weights into the adapter.
_KEEPS_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_METHODS = {"use_dora": "DoRA", "alora_invocation_tokens": "aLoRA", "target_parameters": "an adapter on experts"}
_MAX_ALPHA = 1e6


class PeftConfig:
    def __init__(self, adapter: str, values: Mapping[str, Any]) -> None:
        self._adapter, self._values = adapter, values
        if "lora_parameters" in values:
            raise ModelError(f"{adapter} is an adapter of MLX. Merge it with mlx_lm.fuse, and name the merged folder.")
        if "peft_type" not in values:
            raise ModelError(f"The {CONFIG} of {adapter} has no peft_type. Save the adapter with PEFT.")
        if values["peft_type"] != "LORA":
            raise self._unsupported("peft_type")
        if values.get("init_lora_weights") not in _KEEPS_THE_BASE:
            raise self._unsupported("init_lora_weights")
        for key in sorted(values.keys() - _APPLIED - _SHOWN_BY_TENSORS - _DESCRIPTIVE - _FOR_TRAINING):
            if values[key]:
                raise self._unsupported(key)

    def gain(self, module: str, stored_rank: int) -> float:
        """The multiplier of one module's update. `module` is its name in transformers."""
        with self._reporting_bad_values():
            rank = checks.integer("r", self._for_module(module, "rank_pattern", "r"), 1)
            alpha = self._for_module(module, "alpha_pattern", "lora_alpha")
            alpha = checks.number("lora_alpha", alpha, -_MAX_ALPHA, _MAX_ALPHA)
            if rank != stored_rank:
                raise checks.invalid_value("r", f"{stored_rank}, the rank of the tensors of {module}", rank)
            is_rank_stabilised = checks.boolean("use_rslora", self._values.get("use_rslora") or False)
        return alpha / (math.sqrt(rank) if is_rank_stabilised else rank)

    def _for_module(self, module: str, patterns_key: str, default_key: str) -> object:
        """The value of the first pattern that matches the end of the module's name, or else the common value."""
        if not isinstance(patterns := self._values.get(patterns_key) or {}, dict):
            raise checks.invalid_value(patterns_key, "an object", patterns)
        for pattern, value in patterns.items():
            try:
                if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                    return value
            except re.error:
                raise checks.invalid_value(f"A key of {patterns_key}", "a regular expression", pattern) from None
        return self._values.get(default_key, 8)  # PEFT's default for both the rank and alpha

    @contextmanager
    def _reporting_bad_values(self) -> Iterator[None]:
        try:
            yield
        except OptionError as cause:
            raise ModelError(f"Correct the {CONFIG} of {self._adapter}: {cause}") from None

    def _unsupported(self, key: str) -> ModelError:
        method = f" ({_METHODS[key]})" if key in _METHODS else ""
        # Neither a learnt prompt nor an aLoRA, which acts only after its invocation, can be merged.
        is_prompt = key == "peft_type" and str(self._values[key]).endswith(("_TUNING", "_PROMPT"))
        remedy = "Run it with PEFT." if is_prompt or key == "alora_invocation_tokens" else MERGE_REMEDY
        setting = f"{key:.60} to {reprlib.repr(self._values[key])}{method}"
        return ModelError(f"The {CONFIG} of {self._adapter} sets {setting}, which is not supported. {remedy}")
