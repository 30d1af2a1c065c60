"""Reads the sampling settings in a folder's generation_config.json, with the meaning that transformers gives them."""

from collections.abc import Collection, Mapping
from typing import Any

from forecheck.checkpoints.stored_sampling import StoredSampling, active_settings

_OPTIONS = {key: key for key in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens")}
_OPTIONS |= {"stop_strings": "stop"}
# The keys that Forecheck lacks, each with the values that turn it off.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "bad_words_ids": ([],),
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),  # Without an encoder, both `encoder_` keys apply to the prompt.
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "guidance_scale": (1,),
    "min_length": (0, 1),  # The length includes the prompt, which has at least one token.
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "sequence_bias": ([], {}),
    "token_healing": (False,),
    "watermarking_config": (),
}
_UNSUPPORTED_WHEN_SAMPLING = {"epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": (), "typical_p": (1,)}
_UNSUPPORTED_WHEN_GREEDY = {"penalty_alpha": (0,)}


def generation_sampling(config: Mapping[str, Any], end_tokens: Collection[int]) -> StoredSampling:
    defaults = {ours: config[theirs] for theirs, ours in _OPTIONS.items() if config.get(theirs) is not None}
    if defaults.get("top_k") == -1:  # vLLM's way to say no limit
        defaults["top_k"] = 0
    unsupported = active_settings(config, _UNSUPPORTED)
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    else:
        unsupported |= active_settings(config, _UNSUPPORTED_WHEN_SAMPLING)
    if not config.get("do_sample"):
        unsupported |= active_settings(config, _UNSUPPORTED_WHEN_GREEDY)

    words, suppressed = unsupported.get("bad_words_ids"), defaults.get("suppress_tokens", [])
    if isinstance(words, list) and isinstance(suppressed, list):
        # A bad word of one token is the same as a suppressed token, except that transformers exempts end tokens.
        tokens = [word[0] for word in words if isinstance(word, list) and len(word) == 1 and isinstance(word[0], int)]
        defaults["suppress_tokens"] = suppressed + [token for token in tokens if token not in end_tokens]
        if len(tokens) == len(words):
            del unsupported["bad_words_ids"]
    return StoredSampling(defaults, unsupported)
