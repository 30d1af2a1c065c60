"""The pydantic types that request fields are built from. They accept each form in which clients send a value."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from forecheck.server import limits

T = TypeVar("T")


def _int_if_whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _none_if_unlimited(value: object) -> object:
    return None if value == -1 else _int_if_whole(value)


EmptyAsNone = BeforeValidator(lambda value: value or None)
ListOf = Annotated[list[T], Field(fail_fast=True)]
Integer = Annotated[int, BeforeValidator(_int_if_whole)]
TokenLimit = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_none_if_unlimited)]
TokenBudget = Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_none_if_unlimited)]
NumChoices = Annotated[int, Field(ge=1, le=limits.CHOICES), BeforeValidator(_int_if_whole)]
NumLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS), BeforeValidator(_int_if_whole)]
StopStrings = Annotated[ListOf[Annotated[str, Field(max_length=limits.STOP_LENGTH)]], Field(max_length=limits.STOPS)]


class JsonModel(BaseModel):
    """A JSON object in which null means the same as leaving a field out."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("it must be an object")
        return {name: value for name, value in given.items() if value is not None}
