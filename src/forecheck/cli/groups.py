"""Lets commands share groups of flags, which Typer cannot do by itself."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each dataclass parameter as flags, and gives the command the dataclass."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }

    def run(**values: Any) -> None:
        grouped = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**values, **grouped)

    flat = [parameter for name, parameter in parameters.items() if name not in groups]
    flat += [parameter for group in groups.values() for parameter in inspect.signature(group).parameters.values()]
    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flat]
    vars(run).update(__signature__=inspect.Signature(keywords))
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run
