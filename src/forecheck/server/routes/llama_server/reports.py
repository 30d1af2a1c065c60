"""`/tokenize`, `/detokenize`, `/apply-template` and `/props`. A reply has llama-server's fields and vLLM's."""

from typing import Any

from forecheck.server.body import Json
from forecheck.server.errors import unsupported
from forecheck.server.fields import Checked, Many
from forecheck.server.routes.openai.chat import read_chat
from forecheck.server.served import Served


class Tokenize(Checked):
    model: str | None = None
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class Detokenize(Checked):
    model: str | None = None
    tokens: Many[int] = []


def tokenize(served: Served, body: Json) -> Json:
    is_chat = body.get("messages") is not None
    own = {name: value for name, value in body.items() if not is_chat or name in Tokenize.model_fields}
    request = Tokenize.check(own)
    if not request.parse_special:
        raise unsupported("parse_special", what="parse_special=false")
    if is_chat:
        tokens = _chat_tokens(served, {name: value for name, value in body.items() if name not in own})
    else:
        is_vllm = request.prompt is not None
        text, adds_start = (
            (request.prompt, request.add_special_tokens) if is_vllm else (request.content, request.add_special)
        )
        tokens = served.encode(text, add_special_tokens=adds_start) if text else []
    listed = [{"id": token, "piece": _piece(served, token)} for token in tokens] if request.with_pieces else tokens
    spelled = list(map(served.speller.text, tokens)) if request.return_token_strs else None
    return {"tokens": listed, "count": len(tokens), "max_model_len": served.engine.info.context, "token_strs": spelled}


def detokenize(served: Served, body: Json) -> Json:
    text = served.engine.decode(Detokenize.check(body).tokens)
    return {"content": text, "prompt": text}


def apply_template(served: Served, body: Json) -> Json:
    return {"prompt": served.engine.decode(_chat_tokens(served, body))}


def props(served: Served) -> Json:
    model = served.model_info
    return {
        "default_generation_settings": {"n_ctx": served.context, "params": served.sampling_defaults},
        "total_slots": 1,
        "model_alias": served.name,
        "model_path": served.name,
        "modalities": {"vision": False, "audio": False},
        "chat_template": model.chat_template or "",
        **{name: model.named_tokens.get(name, "") for name in ("bos_token", "eos_token")},
        "build_info": "forecheck",
    }


def _chat_tokens(served: Served, body: Json) -> list[int]:
    request, messages = read_chat(served, body)
    return served.encode(messages, **request.options())


def _piece(served: Served, token: int) -> Any:
    try:
        return served.speller.bytes(token).decode()
    except UnicodeDecodeError:
        return list(served.speller.bytes(token))
