"""Records a model whose output is one vector or one score for each text, in place of logits."""

from forecheck.checkpoints.pooling import Pooling
from forecheck.errors import ModelError
from forecheck.models.architecture import Architecture
from forecheck.models.architectures.llama import Llama
from forecheck.models.recorder import Recorder


def record_model(architecture: Architecture, pooling: Pooling | None, net: Recorder) -> int:
    """Returns the logits, or with a `pooling` the pooled outputs."""
    return _record_pooled(architecture, pooling, net) if pooling else architecture.record(net)


def _record_pooled(architecture: Architecture, pooling: Pooling, net: Recorder) -> int:
    """Returns [wanted rows, outputs]. A text's wanted row is its first for "cls" pooling, and otherwise its last."""
    if not isinstance(architecture, Llama):
        raise ModelError(f"Forecheck cannot pool the hidden states of {architecture.model_type}.")
    graph, weights = net.graph, net.weights
    table = weights.vocabulary_table("model.embed_tokens", architecture.vocab_size, net.width)
    net.tables = table, table
    weights.ignore("lm_head.weight")
    if pooling.mode == "mean":
        net.last_full_state = len(architecture.layers)
        pooled = graph.mean_rows(architecture.record_hidden(net))
    else:
        pooled = net.wanted_rows(architecture.record_hidden(net))
    for name, has_tanh, _ in pooling.dense:
        outputs = stored.rows if (stored := weights.find(f"{name}.weight")) else 1
        pooled = graph.linear(pooled, weights.unquantised_matrix(name, outputs, graph.width(pooled)))
        if f"{name}.bias" in weights:
            pooled = net.add_bias(pooled, f"{name}.bias", outputs)
        pooled = graph.soft_cap(pooled, 1) if has_tanh else pooled
    if pooling.task == "rerank" and graph.width(pooled) != 1:
        raise ModelError(f"The model is a classifier with {graph.width(pooled)} labels, and a reranker has one.")
    return pooled
