"""`/api/tags`, `/api/ps`, `/api/show` and `/api/version`."""

import hashlib

from forecheck import EngineInfo
from forecheck.server.body import Json
from forecheck.server.models import Models
from forecheck.server.served import Served

# Clients read this as Ollama's own, and turn off what older ones lacked. It is the one whose API was checked.
_VERSION = "0.24.0"
_NEVER = "2318-01-01T00:00:00Z"


def version(models: Models) -> Json:
    return {"version": _VERSION}


def tags(models: Models) -> Json:
    entries = [
        _entry(each) | {"modified_at": each.created_at, "capabilities": _capabilities(each)} for each in models.all
    ]
    return {"models": entries}


def running(models: Models) -> Json:
    return {"models": [_running(each, engine.info) for each in models.all if (engine := each.loaded)]}


def _running(served: Served, info: EngineInfo) -> Json:
    entry = _entry(served)
    on_gpu = 0 if info.device == "cpu" else entry["size"]
    return entry | {"expires_at": _NEVER, "size_vram": on_gpu, "context_length": info.context}


def show(served: Served, body: Json) -> Json:
    model = served.model_info
    defaults = {name: value for name, value in served.sampling_defaults.items() if isinstance(value, int | float)}
    return {
        "modelfile": "",
        "parameters": "\n".join(f"{name} {value}" for name, value in defaults.items()),
        "template": model.chat_template or "",
        "details": _details(served),
        "model_info": {
            "general.architecture": model.architecture,
            "general.parameter_count": model.parameters,
            f"{model.architecture}.context_length": served.context,
        },
        "capabilities": _capabilities(served),
        "modified_at": served.created_at,
    }


def _entry(served: Served) -> Json:
    """The digest only tells models apart. It is not that of a file."""
    name = served.name
    digest = hashlib.sha256(ascii((served.source, served.weights)).encode()).hexdigest()
    size = served.model_info.weight_bytes
    return {"name": name, "model": name, "size": size, "digest": digest, "details": _details(served)}


def _details(served: Served) -> Json:
    model = served.model_info
    billions = model.parameters / 1e9
    return {
        "parent_model": "",
        "format": "gguf" if model.is_gguf else "safetensors",
        "family": model.architecture,
        "families": [model.architecture],
        "parameter_size": f"{billions:.1f}B" if billions >= 1 else f"{1000 * billions:.2f}M",
        "quantization_level": served.weights.upper(),
    }


def _capabilities(served: Served) -> list[str]:
    model = served.model_info
    offered = {"tools": model.chat_template, "insert": model.can_infill, "thinking": model.can_think}
    return ["completion", *(name for name, is_there in offered.items() if is_there)]
