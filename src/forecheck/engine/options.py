"""The options of one request, as users pass them and once they are checked."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from forecheck import checks
from forecheck.checks import Option
from forecheck.drafting.proposers.user import Drafter
from forecheck.errors import OptionError
from forecheck.sampling.settings import Sampling, SamplingOptions, check_sampling
from forecheck.text.encoding import require_unicode
from forecheck.text.structured.settings import Structure, check_structure

MAX_SPECULATION = 64

Accept = Literal["match", "rejection", "threshold"]


class Options(SamplingOptions, total=False):
    """The keyword arguments of `generate` and `stream`. None asks for the default."""

    max_tokens: Annotated[int | None, Option("Default: up to the end of the context.", low=1, topic="Ending")]
    stop: str | Sequence[str] | None
    ignore_eos: Annotated[bool | None, Option("Go on past end tokens.", False, topic="Ending")]
    thinking_budget: Annotated[int | None, Option("Close a thought after this many tokens.", low=0, topic="Ending")]
    seed: Annotated[int | None, Option("Makes the text repeatable.")]
    logprobs: int | None
    prompt_logprobs: int | None
    speculation: Literal["auto", "off"] | int | None
    accept: Accept | None
    threshold: float | None
    prediction: str | None
    drafter: Drafter | None
    json_schema: Mapping[str, Any] | None
    strict_schema: bool | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    template_options: Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    cache_salt: str | None


@dataclass(frozen=True)
class Settings:
    max_tokens: int | None
    stops: tuple[str, ...]
    ignore_eos: bool
    thinking_budget: int | None
    sampling: Sampling
    seed: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    chain_length: int | None  # None leaves it to the planner
    accept: Accept
    threshold: float | None
    prediction: str
    drafter: Drafter | None
    structure: Structure
    cache_salt: str | None


def check_options(options: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int) -> Settings:
    for name in options.keys() - Options.__optional_keys__:
        close = difflib.get_close_matches(name, Options.__optional_keys__, n=1)
        advice = f" Did you mean {close[0]!r}?" if close else ""
        raise OptionError(f"There is no option {name!r}.{advice}", param=name)
    given = {**defaults, **{name: value for name, value in options.items() if value is not None}}
    plain = checks.declared(Options, given)

    def top_count(name: str) -> int | None:
        return checks.integer(name, given[name], 0, vocab_size) if name in given else None

    if "drafter" in given and not isinstance(given["drafter"], Drafter):
        raise checks.refusal("drafter", "an object with a method propose(tokens, limit)", given["drafter"])
    accept: Accept = checks.choice("accept", given.get("accept", "match"), get_args(Accept))
    return Settings(
        max_tokens=plain["max_tokens"],
        stops=_check_stops(given.get("stop", ())),
        ignore_eos=plain["ignore_eos"],
        thinking_budget=plain["thinking_budget"],
        sampling=check_sampling(given, vocab_size),
        seed=plain["seed"],
        logprobs=top_count("logprobs"),
        prompt_logprobs=top_count("prompt_logprobs"),
        chain_length=_check_speculation(given.get("speculation", "auto")),
        accept=accept,
        threshold=_check_threshold(given.get("threshold"), accept),
        prediction=_check_prediction(given.get("prediction", "")),
        drafter=given.get("drafter"),
        structure=check_structure(given),
        cache_salt=_check_cache_salt(given.get("cache_salt")),
    )


def _check_stops(given: object) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, list | tuple | set) or not all(isinstance(stop, str) and stop for stop in stops):
        raise checks.refusal("stop", "a string or a list of strings, none of them empty", given)
    return tuple(stops)


def _check_speculation(given: object) -> int | None:
    if isinstance(given, str) and given in ("auto", "off"):
        return None if given == "auto" else 0
    if checks.is_whole(given) and 0 <= given <= MAX_SPECULATION:
        return int(given)
    raise checks.refusal("speculation", f"'auto', 'off' or a length from 1 to {MAX_SPECULATION}", given)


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
    raise checks.refusal("cache_salt", "a string that is not empty", given)


@checks.argument("prediction")
def _check_prediction(given: object) -> str:
    if not isinstance(given, str):
        raise checks.refusal("prediction", "a string", given)
    return require_unicode(given, "The prediction")
