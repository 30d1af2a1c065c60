"""Checks a finished answer against the keywords of its schema that the grammar could not enforce."""

import json
import reprlib

from forecheck.errors import OptionError
from forecheck.text.structured.patterns import MATCH_SECONDS
from forecheck.text.structured.schema_validator import violations
from forecheck.text.structured.settings import StructureOptions


def check_answer(structure: StructureOptions, text: str) -> None:
    """Raises OptionError if `text`, a whole answer under `json_schema`, breaks the schema."""
    if (schema := structure.json_schema) is None:
        return
    from forecheck.text.structured.value_rules import is_enforced  # It imports llguidance.

    if is_enforced(schema, structure.is_strict):
        return
    try:
        (error,) = violations(schema, schema, [json.loads(text)])
    except json.JSONDecodeError:  # A stop string cut the answer, or it is a call.
        return
    except (TimeoutError, RecursionError, ValueError) as cause:
        reason = (
            f"that takes over {MATCH_SECONDS:g} s" if isinstance(cause, TimeoutError) else "it is too deep or large"
        )
        raise OptionError(f"The answer cannot be checked against json_schema: {reason}.", param="json_schema") from None
    if error:
        raise OptionError(
            f"The answer breaks {error.validator or 'false'!r} of json_schema at {error.json_path:.200}, where it has "
            f"{reprlib.repr(error.instance)}. That could not be enforced while it was written.",
            param="json_schema",
        )
