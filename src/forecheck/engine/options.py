"""The options of one request, as users pass them and once they are checked."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from forecheck import checks
from forecheck.checks import Option
from forecheck.drafting.proposers.user import Drafter
from forecheck.errors import OptionError
from forecheck.sampling.settings import SamplingOptions, SamplingParams, check_sampling
from forecheck.text.encoding import require_unicode
from forecheck.text.structured.settings import StructureOptions, check_structure

MAX_SPECULATION = 64

Accept = Literal["match", "rejection", "threshold"]


class Options(SamplingOptions, total=False):
    """The keyword arguments of `generate` and `stream`. None asks for the default.

    Ending:
        max_tokens: The most tokens in the answer. Default: until an end token, or the end of the context.
        stop: A string or a list of strings. The text ends before the first one to appear, and no part of that one is
            streamed. The spelling of a special token matches that token.
        ignore_eos: Whether to go on past end tokens.
        thinking_budget: Closes a reasoning model's thinking after this many tokens.

    Sampling:
        temperature: Divides the logits. 0 is greedy decoding.
        top_k: Keeps this many of the likeliest tokens. 0 is no limit.
        top_p: Keeps the likeliest tokens until their probabilities add up to this.
        min_p: Drops tokens that are less likely than this share of the likeliest.
        temperature_last: Whether top-k, top-p and min-p, which apply in that order, come before the temperature and
            not after it. Default: only for GGUF files, as in llama.cpp.
        samplers: llama.cpp's list, such as `["top_k", "temperature"]`. It turns off the samplers that it leaves out,
            and sets `temperature_last`. Some orders are refused.
        seed: Any integer, which makes the answer repeatable. Default: a new one for each request.
        logit_bias: Maps token ids to numbers, up to 10^9, that are added to their logits. `-inf` bans a token.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of tokens that are in the
            prompt or the answer. 1 is no penalty.
        repetition_window: How many of the latest tokens `repetition_penalty` looks at. 0 is all of them.
        frequency_penalty: Subtracted from a token's logit for each time that the answer has used it.
        presence_penalty: Subtracted from a token's logit once, if the answer has used it.
        penalties_share_window: Whether the frequency and presence penalties count the tokens in `repetition_window`,
            the prompt's included, as in llama.cpp.

    Logprobs:
        logprobs: Reports each token's logprob and this many top tokens, before any bias, penalty or sampler.
        prompt_logprobs: Like `logprobs`, for the prompt's tokens after the first. A cached prompt is computed again.

    Speculation:
        speculation: Guesses per pass: `"auto"` (the default), `"off"`, or a fixed number up to 64.
        accept: The rule that accepts guesses: `"match"` (the default), `"rejection"`, or the lossy `"threshold"`.
        threshold: For `accept="threshold"`, which needs it: how likely a guess must be, relative to the best token.
        prediction: Text that the answer is expected to resemble, as a source of guesses.
        drafter: A source of guesses of your own: an object with a method `propose(tokens, limit)`.

    Structure:
        json_schema: A JSON schema that the answer must fit, or a pydantic class or dataclass.
        unlisted_keys: Whether an object may have keys beyond its `properties`, where the schema says nothing of others.
            Default: True, as JSON Schema has it, but False for a class.
        strict_schema: Whether a schema with a keyword that cannot be enforced is refused. Default: True.
        grammar: A GBNF grammar that the answer must fit.
        tools: The functions that the model may call: Python functions, or descriptions in OpenAI's format.
        tool_choice: `"auto"` (the default), `"none"`, `"required"`, or one function, in OpenAI's format.
        parallel_tool_calls: Whether one answer may have several calls. Default: True.

    Prompt:
        template_options: Variables for the chat template, such as `{"enable_thinking": False}`.
        continue_final_message: Whether the answer goes on from the text of the last message.
        add_generation_prompt: False leaves the start of the assistant's turn out of the prompt.
        truncate: Whether a conversation that is too long loses its oldest turns, and is not refused. The answer gets
            room for `max_tokens`, up to a quarter of the context. `Stats.truncated_messages` says how many went.
        cache_salt: A string. The request then shares cached text and earlier answers only with requests that have the
            same salt, and reuses a cached prefix only up to a boundary, such as the end of a message.
    """

    max_tokens: Annotated[int | None, Option("The most tokens in the answer.", low=1, topic="Ending")]
    stop: str | Sequence[str] | None
    ignore_eos: Annotated[bool | None, Option("Go on past end tokens.", False, topic="Ending")]
    thinking_budget: Annotated[int | None, Option("End the thinking after this many tokens.", low=0, topic="Ending")]
    seed: Annotated[int | None, Option("Makes the answer repeatable.")]
    logprobs: int | None
    prompt_logprobs: int | None
    speculation: Literal["auto", "off"] | int | None
    accept: Accept | None
    threshold: float | None
    prediction: str | None
    drafter: Drafter | None
    json_schema: Mapping[str, Any] | type | None
    unlisted_keys: bool | None
    strict_schema: bool | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any] | Callable[..., object]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    template_options: Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    truncate: Annotated[
        bool | None, Option("Leave out the oldest turns of a conversation that is too long.", False, topic="Ending")
    ]
    cache_salt: str | None


@dataclass(frozen=True)
class Settings:
    """A request's `Options` once they are checked, with the defaults filled in."""

    max_tokens: int | None
    stops: tuple[str, ...]
    ignore_eos: bool
    thinking_budget: int | None
    sampling: SamplingParams
    seed: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    chain_length: int | None  # a fixed number of guesses per pass; None leaves it to the planner
    accept: Accept
    threshold: float | None
    prediction: str
    drafter: Drafter | None
    structure: StructureOptions
    truncate: bool
    cache_salt: str | None


def check_options(options: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int) -> Settings:
    for name in options.keys() - Options.__optional_keys__:
        similar = difflib.get_close_matches(name, Options.__optional_keys__, n=1)
        advice = f" Did you mean {similar[0]!r}?" if similar else ""
        raise OptionError(f"There is no option {name!r}.{advice}", param=name)
    given = {**defaults, **{name: value for name, value in options.items() if value is not None}}
    declared = checks.declared_options(Options, given)

    def num_top_logprobs(name: str) -> int | None:
        return checks.integer(name, given[name], 0, vocab_size) if name in given else None

    if "drafter" in given and not isinstance(given["drafter"], Drafter):
        raise checks.invalid_value("drafter", "an object with a method propose(tokens, limit)", given["drafter"])
    accept: Accept = checks.choice("accept", given.get("accept", "match"), get_args(Accept))
    return Settings(
        max_tokens=declared["max_tokens"],
        stops=_check_stops(given.get("stop", ())),
        ignore_eos=declared["ignore_eos"],
        thinking_budget=declared["thinking_budget"],
        sampling=check_sampling(given, vocab_size),
        seed=declared["seed"],
        logprobs=num_top_logprobs("logprobs"),
        prompt_logprobs=num_top_logprobs("prompt_logprobs"),
        chain_length=_check_speculation(given.get("speculation", "auto")),
        accept=accept,
        threshold=_check_threshold(given.get("threshold"), accept),
        prediction=_check_prediction(given.get("prediction", "")),
        drafter=given.get("drafter"),
        structure=check_structure(given),
        truncate=declared["truncate"],
        cache_salt=_check_cache_salt(given.get("cache_salt")),
    )


def _check_stops(given: object) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, list | tuple | set) or not all(isinstance(stop, str) and stop for stop in stops):
        raise checks.invalid_value("stop", "a string or a list of strings, none of them empty", given)
    return tuple(stops)


def _check_speculation(given: object) -> int | None:
    if isinstance(given, str) and given in ("auto", "off"):
        return None if given == "auto" else 0
    if checks.is_whole(given) and 0 <= given <= MAX_SPECULATION:
        return int(given)
    raise checks.invalid_value("speculation", f"'auto', 'off' or a length from 1 to {MAX_SPECULATION}", given)


def _check_threshold(given: object, accept: Accept) -> float | None:
    if accept == "threshold":
        with checks.argument("accept" if given is None else "threshold"):
            return checks.number("With accept='threshold', threshold", given, 0, 1, above_low=True)
    if given is not None:
        message = "threshold belongs to the lossy rule. Add accept='threshold', or leave it out."
        raise OptionError(message, param="threshold")
    return None


def _check_cache_salt(given: object) -> str | None:
    if given is None or (isinstance(given, str) and given):
        return given
    raise checks.invalid_value("cache_salt", "a string that is not empty", given)


@checks.argument("prediction")
def _check_prediction(given: object) -> str:
    if not isinstance(given, str):
        raise checks.invalid_value("prediction", "a string", given)
    return require_unicode(given, "The prediction")
