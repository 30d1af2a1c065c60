"""How an embedding model or a reranker turns its hidden states into one vector or one score, by its own files."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from forecheck import checks
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.safetensors import read_header
from forecheck.checkpoints.source import ENCODER_SETTINGS, PROMPT_SETTINGS, Source, is_classifier
from forecheck.checkpoints.tensors import Tensor
from forecheck.errors import ModelError

Mode = Literal["cls", "mean", "last"]

_MODES: dict[str, Mode] = {"cls": "cls", "mean": "mean", "lasttoken": "last"}
_GGUF_MODES: dict[int, Mode] = {1: "mean", 2: "cls", 3: "last"}
_GGUF_RANK = 4
# The layers after the pooling: llama.cpp's names, and then Ollama's.
POOLING_GGUF_NAMES = {"dense_2": "dense.0", "dense_3": "dense.1", "dense.0": "dense.0", "dense.1": "dense.1"}
POOLING_GGUF_NAMES |= {"cls": "classifier.dense", "cls.output": "classifier.out_proj"}


class Dense(NamedTuple):
    """A linear layer after the pooling. Its tensors give its size, and whether it has a bias."""

    name: str
    has_tanh: bool = False
    file: str | None = None  # its weights, if they are not among the model's


_CLASSIFIER = (Dense("classifier.dense", has_tanh=True), Dense("classifier.out_proj"))


@dataclass(frozen=True)
class Pooling:
    task: Literal["embed", "rerank"]
    mode: Mode  # whose hidden state is taken: the first token's, the mean of all, or the last one's
    dense: tuple[Dense, ...] = ()
    normalize: bool = False  # whether vectors get the length 1, or scores go through a sigmoid
    max_tokens: int | None = None  # the length that the model was trained for, if less than its context
    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes for the text, by name
    default_prompt: str = ""
    lowercase: bool = False


def pooling_in_folder(source: Source, config: Mapping[str, Any]) -> Pooling | None:
    """Reads sentence-transformers' files. Returns None for a model that writes text."""
    if is_classifier(config):
        _require_encoder(source.name, str(config.get("model_type")))
        pooling = Pooling("rerank", "cls", _CLASSIFIER, _has_sigmoid(source, config))
    elif (modules := source.modules()) and modules[-1][0] != "LogitScore":  # That one reads a language model's logits.
        pooling = _from_modules(source, modules)
    else:
        return None
    encoder, settings = source.json(ENCODER_SETTINGS), source.json(PROMPT_SETTINGS)
    prompts, default = settings.get("prompts") or {}, settings.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(prompt, str) for prompt in prompts.values()):
        raise checks.invalid_value("prompts", "an object of strings", prompts)
    length = encoder.get("max_seq_length")
    stated = source.json("tokenizer_config.json").get("model_max_length")
    if length is None and checks.is_integer(stated) and stated > 1:
        length = stated
    return replace(
        pooling,
        max_tokens=None if length is None else checks.integer("max_seq_length", length, 2),
        prompts=prompts,
        default_prompt=prompts[checks.choice("default_prompt_name", default, prompts)] if default else "",
        lowercase=checks.boolean("do_lower_case", encoder.get("do_lower_case", False)),
    )


def _require_encoder(model: str, architecture: str) -> None:
    if "bert" not in architecture:
        raise ModelError(
            f"{model} is a classifier of the architecture {architecture!r:.40}. "
            "Forecheck runs only rerankers that are encoders of BERT's family."
        )


def _from_modules(source: Source, modules: list[tuple[str, str]]) -> Pooling:
    kinds = [kind for kind, _ in modules]
    normalize = kinds[-1] == "Normalize"
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2 : len(kinds) - normalize]) - {"Dense"}:
        raise ModelError(
            f"{source.name} has the modules {', '.join(kinds):.200}. Forecheck runs a Transformer, a Pooling, "
            "any Dense layers and a Normalize, in that order."
        )
    configs = [(path, f"{path}/config.json") for kind, path in modules if kind in ("Pooling", "Dense")]
    for _, file in configs:
        source.require(file)
    dense = (
        Dense(f"dense.{index}", _is_activation(source, source.json(file), "Tanh"), f"{path}/model.safetensors")
        for index, (path, file) in enumerate(configs[1:])
    )
    return Pooling("embed", _mode(source.name, source.json(configs[0][1])), tuple(dense), normalize)


def _mode(model: str, config: Mapping[str, Any]) -> Mode:
    """Earlier releases of sentence-transformers have a flag for each mode, such as `pooling_mode_mean_tokens`."""
    flagged = [key.removeprefix("pooling_mode_") for key, is_on in config.items() if "pooling_mode_" in key and is_on]
    name = config.get("pooling_mode") or "+".join(key.removesuffix("_tokens").removesuffix("_token") for key in flagged)
    if not isinstance(name, str) or name not in _MODES:
        raise ModelError(f"{model} has the pooling mode {name!r:.60}, and Forecheck has {', '.join(_MODES)}.")
    if config.get("include_prompt", True) is not True and name == "mean":
        raise ModelError(f"{model} sets include_prompt to false, which Forecheck lacks.")
    return _MODES[name]


def _has_sigmoid(source: Source, config: Mapping[str, Any]) -> bool:
    """Each release of sentence-transformers keeps a reranker's activation in another place."""
    places = (source.json(PROMPT_SETTINGS), config.get("sentence_transformers"))
    stated = [place.get("activation_fn") for place in places if isinstance(place, dict)]
    activation = next(filter(None, [*stated, config.get("sbert_ce_default_activation_function")]), None)
    return _is_activation(source, {"activation_function": activation}, "Sigmoid")


def _is_activation(source: Source, config: Mapping[str, Any], default: str) -> bool:
    """Whether the config has the `default` activation, rather than none. Any other is refused."""
    name = str(config.get("activation_function") or default).rpartition(".")[2]
    if name not in (default, "Identity"):
        raise ModelError(f"{source.name} ends with the activation {name!r:.60}, and Forecheck has {default} or none.")
    return name == default


def with_pooling_tensors(stored: Iterable[Tensor], source: Source, pooling: Pooling) -> Iterator[Tensor]:
    """Adds the dense layers that have files of their own. A decoder saved without its LM head also gets its prefix."""
    for tensor in stored:
        is_bare = tensor.name.startswith(("embed_tokens.", "layers.", "norm."))
        yield replace(tensor, name=f"model.{tensor.name}") if is_bare else tensor
    for layer in pooling.dense:
        for tensor in read_header(source.require(layer.file), source.versions) if layer.file else ():
            yield replace(tensor, name=tensor.name.replace("linear", layer.name))


def pooling_in_gguf(model: str, architecture: str, keys: GgufSettings) -> Pooling | None:
    """Returns None for a model that writes text. GGUF has no prefixes, and llama.cpp normalises every vector."""
    kind = keys.get("pooling_type", int, 0)
    if kind == _GGUF_RANK or "cls.output.weight" in keys.tensors:
        _require_encoder(model, architecture)
        if "cls.weight" not in keys.tensors:
            raise ModelError(
                f"{model} is a reranker without the dense layer that BERT has before its classifier. "
                "llama.cpp's converter drops that layer, which changes the ranking. Use the model's safetensors."
            )
        keys.ignore("classifier.output_labels")
        return Pooling("rerank", "cls", _CLASSIFIER, normalize=True)
    if not kind:
        return None
    if kind not in _GGUF_MODES:
        raise keys.unsupported("pooling_type")
    keys.ignore("dense_2_feat_", "dense_3_feat_", "classifier.output_labels")
    dense = sorted(ours for theirs, ours in POOLING_GGUF_NAMES.items() if f"{theirs}.weight" in keys.tensors)
    return Pooling("embed", _GGUF_MODES[kind], tuple(map(Dense, dense)), keys.get("normalize_embeddings", bool, True))
