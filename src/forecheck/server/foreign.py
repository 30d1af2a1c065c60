"""Decides about the fields that a route does not take.

Clients send all sorts of bookkeeping, so an unknown field is ignored. But one that would change the answer on
another server or another route is refused, and so is a misspelling of one of ours.
"""

import difflib
from collections.abc import Mapping
from typing import get_args

from pydantic.fields import FieldInfo

from forecheck.message_keys import unread_content
from forecheck.server.errors import ApiError, unsupported

_NO_EFFECT_WHEN_EMPTY = """
    adapter_id allowed_token_ids audio background bad_words banned_strings chat_template chat_template_kwargs
    context_management continue_final_message conversation documents drafter dry_multiplier dynatemp_range ebnf echo
    format functions grammar guided_choice guided_grammar guided_json guided_regex images include_stop_str_in_output
    input input_prefix input_suffix instructions json_schema logit_bias logits_processors logprobs lora lora_path
    max_completion_tokens max_new_tokens max_output_tokens messages min_new_tokens min_tokens mirostat mirostat_mode
    moderation n_indent n_probs no_repeat_ngram_size options parallel_tool_calls post_sampling_probs
    previous_response_id prompt prompt_embeds reasoning reasoning_effort regex repetition_detection response_format
    samplers smoothing_factor stop_regex stop_sequences stop_token_ids structural_tag structured_outputs suffix system
    template_options text tools top_a top_logprobs truncate_prompt_tokens use_beam_search xtc_probability
"""
_MEDIA = "attachments audios files image image_data image_url multi_modal_data multimodal_data video videos"
# Here 0 asks for something: no thinking.
_BUDGETS = ["reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"]
# The values that ask for nothing, which clients often send as defaults.
_NEUTRAL: dict[str, tuple[object, ...]] = dict.fromkeys(_NO_EFFECT_WHEN_EMPTY.split(), (False, "", [], {}))
_NEUTRAL |= dict.fromkeys(_MEDIA.split(), (False, "", [], {}))
_NEUTRAL |= dict.fromkeys(
    ["best_of", "length_penalty", "n", "n_cmpl", "num_beams", "repeat_penalty", "tfs", "tfs_z", "typical_p"], (1,)
)
_NEUTRAL |= dict.fromkeys(["add_generation_prompt", "add_special_tokens", "do_sample", "skip_special_tokens"], (True,))
_NEUTRAL |= dict.fromkeys(["enable_thinking", "prompt_logprobs", "think", "thinking", "web_search_options"], ())
_NEUTRAL |= dict.fromkeys([*_BUDGETS, "num_predict"], (-1,))
_NEUTRAL |= {
    "function_call": ("none",),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek"),
    "t_max_predict_ms": (-1, 0),
    "tool_choice": ("none", "auto"),
    "top_n_sigma": (-1, 0),
}

_THINKING = 'Use template_options: {"enable_thinking": ...}.'
_ADVICE = {
    "conversation": "Use previous_response_id, or send the whole conversation as input.",
    "function_call": "Use tool_choice.",
    "functions": "Use tools.",
    "guided_json": "Use response_format.",
    "guided_grammar": "Use grammar.",
    "prompt_logprobs": "Use echo and logprobs on /v1/completions.",
    **dict.fromkeys(["enable_thinking", "think", "thinking", *_BUDGETS], _THINKING),
}


def check_foreign(fields: Mapping[str, object], known: Mapping[str, FieldInfo]) -> None:
    for name, value in fields.items():
        if name in ("messages", "input") and name in known and isinstance(value, list):
            _check_messages(name, value, known[name])
        if value is None or name in known:
            continue
        if name in _NEUTRAL:
            if value not in _NEUTRAL[name]:
                raise unsupported(name, _ADVICE.get(name, "It would change the answer, so leave it out."))
        elif close := difflib.get_close_matches(name[:64].lower(), known, n=1, cutoff=0.87):
            raise ApiError(f"There is no field {name!r}. Did you mean {close[0]!r}?", name, code="unknown_parameter")


def _check_messages(name: str, messages: list[object], field: FieldInfo) -> None:
    """Refuses content under a key that this route's kind of message lacks."""
    read = get_args(field.annotation)[0].model_fields
    for index, message in enumerate(messages):
        if isinstance(message, dict) and (key := unread_content(message, read)):
            advice = "The model would answer without seeing it. Put any text in content, or leave it out."
            raise unsupported(f"{name}[{index}].{key:.100}", advice)
