"""Finds the local models whose names end in a given one. That is the last meaning that a name can have."""

import re
from collections.abc import Sequence

from forecheck.checkpoints import hub, ollama
from forecheck.checkpoints.model_names import HubName, hub_name, is_gguf_name
from forecheck.errors import ModelError

# The families whose ids on the Hub are from before ids had owners. They keep that meaning when the Hub is out of reach.
_OWNERLESS_ID = re.compile(r"(distil)?(gpt2|bert|roberta)\b|(albert|camembert|ctrl|openai-gpt|t5|transfo|xlm|xlnet)\b")


def is_ownerless_hub_id(name: str) -> bool:
    return bool(_OWNERLESS_ID.match(name.lower())) and ":" not in name


def with_owners(name: str, may_be_in_library: bool) -> list[HubName]:
    """The name after the owner of each cached repository that it could mean."""
    repository = re.split("[@:]", name)[0].lower()
    # A tag could be a size in Ollama's library, as in llama3.2:3b, where no model has "gguf" in its name.
    is_tagged = ":" in name and not is_gguf_name(name) and "gguf" not in repository
    if is_ownerless_hub_id(name) or (is_tagged and may_be_in_library):
        return []
    cached = (each.partition("/") for each in hub.cached_repositories())
    found = (hub_name(f"{o}/{end}{name[len(end) :]}") for o, _, end in cached if end and end.lower() == repository)
    return list(filter(None, found))


def stored_endings(name: str, may_be_in_library: bool) -> list[ollama.OllamaModel]:
    """The stored models of this name in any namespace. Those are often altered copies of the library's own."""
    if not (wanted := ollama.place_of(name)) or "/" in name or is_ownerless_hub_id(name):
        return []
    if may_be_in_library and "gguf" not in wanted.model:
        return []
    return [each for each in ollama.stored_models() if each.place[2:] == (wanted.model, wanted.tag.lower())]


def ambiguous(name: str, meanings: Sequence[object]) -> ModelError:
    return ModelError(f"{name} may mean {' or '.join(map(str, meanings))}. Give more of the name.")
