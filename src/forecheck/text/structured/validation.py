"""Checks a finished answer against the keywords of its schema that the grammar could not enforce."""

import json

from forecheck.errors import OptionError
from forecheck.text.structured.settings import Structure


def check_answer(structure: Structure, text: str) -> None:
    """Raises OptionError if `text`, a whole answer under `json_schema`, breaks the schema."""
    if structure.json_schema is None or structure.is_strict:
        return
    from jsonschema import Draft202012Validator
    from referencing import Registry

    try:
        error = next(
            Draft202012Validator(structure.json_schema, registry=Registry()).iter_errors(json.loads(text)), None
        )
    except Exception:
        return
    if error and error.validator in ("uniqueItems", "not", "contains", "oneOf"):
        raise OptionError(f"The answer breaks {error.validator!r} at {error.json_path}.", param="json_schema")
