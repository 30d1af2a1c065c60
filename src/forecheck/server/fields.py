"""The request fields that the routes share. Their types are checked here, and their ranges by the engine."""

import math
import reprlib
import secrets
import sys
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, model_validator

from forecheck import Options
from forecheck.server import limits
from forecheck.server.body import Json
from forecheck.server.errors import ApiError
from forecheck.server.foreign import NEUTRAL, Neutral, check_foreign
from forecheck.server.turns import LEFT_OUT

Item = TypeVar("Item")

_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text")
_MEDIA = ("input_image", "input_file", "input_audio", "image_url", "file")
_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp's seed has 32 bits, and its clients send -1 with or without a sign.


def first_given(*values: Item | None) -> Item | None:
    return next((value for value in values if value is not None), None)


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _limit(value: object) -> object:
    return None if value == -1 else _whole(value)


def _mapped(value: object) -> object:
    """llama.cpp's clients send biases as a list of pairs, with false for a ban."""
    if not isinstance(value, list):
        return value
    if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is int for pair in value):
        raise ValueError("it must be an object, or a list of [token id, bias] pairs")
    return {str(token): -math.inf if bias is False else bias for token, bias in value}


UnlessEmpty = BeforeValidator(lambda value: value or None)  # Clients send an empty value for none.
Many = Annotated[list[Item], Field(fail_fast=True)]
Integer = Annotated[int, BeforeValidator(_whole)]
Limit = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_limit)]
Budget = Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_limit)]
Choices = Annotated[int, Field(ge=1, le=limits.CHOICES), BeforeValidator(_whole)]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS), BeforeValidator(_whole)]
Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]


class Shape(BaseModel):
    """A JSON object in which null means the same as leaving a field out."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("it must be an object")
        return {name: value for name, value in given.items() if value is not None}


class Checked(Shape):
    """A whole body."""

    foreign: ClassVar[Neutral] = NEUTRAL
    cache_salt: Any = None  # `Client` reads it for every route. Listing it here gets a misspelling refused.

    @classmethod
    def check(cls, fields: Json) -> Self:
        check_foreign(fields, cls.model_fields, cls.foreign)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _refusal(error) from None


class Part(Shape):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if self.text is None and self.refusal is None:
            raise ValueError("it has no text")
        return self


def _as_parts(value: object) -> object:
    if not isinstance(value, str | list):
        raise ValueError("it must be a string or a list of text parts")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Content = Annotated[Many[Part], BeforeValidator(_as_parts)]


def text_of(content: list[Part] | None) -> str:
    return "".join(part.text or part.refusal or "" for part in content or ())


def without_media(result: object) -> object:
    """A tool's result, with a note for each part that is no text."""
    if not isinstance(result, list):
        return result
    return [{"type": "text", "text": LEFT_OUT} if _is_among(part, _MEDIA) else part for part in result]


def _is_among(part: object, types: tuple[str, ...]) -> bool:
    return isinstance(part, dict) and part.get("type") in types


class Said(Shape):
    """A message, with its thinking parts apart from its text."""

    content: Content | None = None
    thoughts: Many[Json] = []

    @model_validator(mode="before")
    @classmethod
    def _with_parts_sorted(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        content, thoughts = given.get("content"), []
        if given.get("role") == "assistant" and isinstance(content, list):
            thoughts = [part for part in content if _is_among(part, _THOUGHTS)]
            content = [part for part in content if not _is_among(part, _THOUGHTS)]
        return given | {
            "thoughts": thoughts,
            "content": without_media(content) if given.get("role") == "tool" else content,
        }


class Prediction(Shape):
    type: Literal["content"]
    content: Content


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SchemaFormat(Shape):
    schema_: Json | None = Field(None, alias="schema")
    strict: bool = False


class Format(SchemaFormat):
    """The schema lies under `json_schema` on the chat route, and beside `type` on the responses route."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.required_schema() is None:
            raise ValueError("it has no schema")
        return self

    def required_schema(self) -> Json | None:
        schema = (self.json_schema or self).schema_
        if self.type == "json_object" and not schema:
            return {"type": "object"}
        return None if self.type == "text" else schema


def _with_declared_options(base: type[Shape]) -> type[Shape]:
    fields: dict[str, Any] = {}
    for name, hint in Options.__annotations__.items():
        if hasattr(hint, "__metadata__"):
            kind, _ = get_args(hint)
            fields[name] = (Integer | None if kind == int | None else kind, None)
    return create_model(base.__name__, __base__=base, **fields)


@_with_declared_options
class Passed(Shape):
    """The fields that go to the engine under their own names."""

    logit_bias: Annotated[Json, BeforeValidator(_mapped)] | None = None
    speculation: Any = None
    accept: str | None = None
    threshold: float | None = None
    temperature_last: bool | None = None
    penalties_share_window: bool | None = None
    samplers: Annotated[Any, UnlessEmpty] = None


class BudgetFields(Shape):
    """The most tokens that a thought may take: under our name, vLLM's, and llama-server's three."""

    thinking_budget: Budget = None
    thinking_token_budget: Budget = None
    reasoning_budget_tokens: Budget = None
    thinking_budget_tokens: Budget = None
    reasoning_budget: Budget = None

    def budget(self) -> int | None:
        return first_given(*(getattr(self, name) for name in BudgetFields.model_fields))


class Fields(Checked, BudgetFields, Passed):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Integer | None = None
    max_completion_tokens: Limit = None
    n_predict: Integer | None = None
    stop: Annotated[Many[Stop], Field(max_length=limits.STOPS), BeforeValidator(_listed)] = []
    prediction: Prediction | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Annotated[Integer, Field(ge=-1)] | None = None
    grammar: Annotated[str | None, UnlessEmpty] = None
    json_schema: Annotated[Json | None, UnlessEmpty] = None

    def options(self) -> Json:
        """As the engine takes them. Other servers' clients say -1 for no limit and for no seed."""
        options = {name: getattr(self, name) for name in Passed.model_fields}
        options["max_tokens"] = self.token_limit()
        options["stop"] = list(filter(None, self.stop)) if "stop" in self.model_fields_set else None
        options["prediction"] = self.prediction and text_of(self.prediction.content)
        # None would mean the server's default.
        if options["max_tokens"] == -1:
            options["max_tokens"] = sys.maxsize
        if options["seed"] in _RANDOM_SEEDS:
            options["seed"] = secrets.randbits(63)
        if options["top_k"] == -1:
            options["top_k"] = 0
        if options["top_p"] == 0:  # OpenAI allows it, and keeps the best token.
            options |= {"top_p": 1, "top_k": 1}
        # `Served.completed` restates these two, since their meaning depends on the model's defaults.
        options |= {"repeat_penalty": self.repeat_penalty, "repeat_last_n": self.repeat_last_n}
        return options | {"grammar": self.grammar, "thinking_budget": self.budget()} | self.schema_options(None)

    def schema_options(self, form: Format | None) -> Json:
        schema = form and form.required_schema()
        if form and schema is not None:
            if self.json_schema:
                raise ApiError("Give a schema as json_schema or as a format, not both.", "json_schema")
            return {"json_schema": schema, "strict_schema": form.strict or (form.json_schema or form).strict}
        return {"json_schema": self.json_schema, "strict_schema": False} if self.json_schema else {}

    def token_limit(self) -> int | None:
        return first_given(self.max_completion_tokens, self.max_tokens, self.n_predict)


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
    if first["type"] == "missing":
        return ApiError(f"{param} is required.", param, code="missing_required_parameter")
    reason = first["msg"].removeprefix("Value error, ").replace("Input", "it").replace(" after validation", "")
    given = reprlib.repr(first["input"])
    return ApiError(f"{param} cannot be {given}: {reason[0].lower()}{reason[1:]}.", param, code="invalid_value")
