"""Validates values against a normalised schema, with the jsonschema package, which is imported lazily."""

import re
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from forecheck.text.structured.keywords import UNENFORCED, Json, constraints_of, equality_key, with_children
from forecheck.text.structured.patterns import MATCH_SECONDS, search_pattern
from forecheck.text.structured.schemas import resolve
from forecheck.text.structured.string_formats import FORMATS

if TYPE_CHECKING:
    from jsonschema import ValidationError


def violations(schema: Json, root: Json, values: list[Any]) -> Iterator["ValidationError | None"]:
    """Yields, for each value, how it breaks `schema`, or None. `schema` is a part of `root`.

    Raises TimeoutError once the check has taken `MATCH_SECONDS`, since other requests wait for it.
    """
    from jsonschema import Draft202012Validator, ValidationError, validators
    from referencing import Registry

    deadline = time.thread_time() + MATCH_SECONDS

    def seconds_left() -> float:
        if (left := deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def matches(pattern: str, text: str) -> bool:
        try:
            return search_pattern(pattern, text, seconds_left())
        except ValueError:  # An invalid pattern restricts nothing.
            return True

    def keyword(kinds: tuple[type, ...], holds: Callable[[Any, Any], bool]) -> Callable[..., Iterator[Any]]:
        def check(_: object, given: Any, value: Any, __: object) -> Iterator[ValidationError]:
            if type(value) in kinds and not holds(given, value):
                yield ValidationError("")

        return check

    def reference(*arguments: Any) -> Any:
        seconds_left()  # Only through references can the work grow faster than the schema.
        return Draft202012Validator.VALIDATORS["$ref"](*arguments)

    # jsonschema's own checks read patterns as Python's, divide in floating point, and compare each pair of items.
    keywords = {
        "pattern": keyword((str,), matches),
        "format": keyword((str,), lambda name, text: name not in FORMATS or matches(FORMATS[name], text)),
        "multipleOf": keyword((int, float), lambda step, value: not Fraction(repr(value)) % Fraction(repr(step))),
        "uniqueItems": keyword((list,), lambda _, items: len(set(map(equality_key, items))) == len(items)),
        "$ref": reference,
    }

    def sanitised(given: Any) -> Any:
        if isinstance(given, bool):
            return given
        own = with_children(constraints_of(given), sanitised)
        if "$ref" in own and resolve(root, own["$ref"]) is None:
            del own["$ref"]
        if "patternProperties" in own:
            own["patternProperties"] = {
                _keys_pattern([key for key in set(_all_keys(values)) if matches(pattern, key)], number): each
                for number, (pattern, each) in enumerate(own["patternProperties"].items())
            }
        return own

    whole = own = sanitised(schema)
    if "$ref" in repr(own):
        whole = sanitised(root) | {"$defs": {name: sanitised(each) for name, each in root.get("$defs", {}).items()}}
    kind: Any = validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]
    validator = kind(whole, registry=Registry()).evolve(schema=own)
    for value in values:
        error = next(validator.iter_errors(value), None)
        yield error and max(_causes(error), key=lambda each: (each.validator in UNENFORCED, len(each.absolute_path)))


def _causes(error: "ValidationError") -> list["ValidationError"]:
    """The error in each branch of an `anyOf`, which says more than that all of them failed."""
    return [cause for each in error.context or () for cause in _causes(each)] or [error]


def _keys_pattern(keys: list[str], number: int) -> str:
    """A regex for exactly these keys, since jsonschema would match `patternProperties` with no time limit."""
    return rf"(?#{number})^(?:{'|'.join(map(re.escape, keys)) if keys else '(?!)'})\Z"


def _all_keys(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _all_keys(item)
