"""Peak resident memory, loading included, beside the packed weights and the cache in use. Linux only."""

import resource

from benchmarks.common import contest, passes
from forecheck.backends.cache_spec import CacheSpec
from forecheck.backends.native import NativeRuntime
from forecheck.models.checkpoint import open_checkpoint
from forecheck.models.weights import STORED


def main() -> None:
    parser = contest.common_arguments(__doc__)
    parser.add_argument("--length", type=int, help="read this many tokens, instead of the longest prompt")
    arguments = parser.parse_args()
    engine, prompts = contest.load(arguments)
    tokens = passes.any_tokens(arguments.length or 0) or max((prompt.tokens for _, prompt in prompts), key=len)
    answer = engine.generate(tokens, temperature=0, max_tokens=arguments.max_tokens).token_ids
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    runtime, weights, cache = NativeRuntime(1), 0, 0
    for name, packed_as in [(arguments.model, engine.info.weights), (engine.info.draft, engine.info.draft_weights)]:
        if not (name and packed_as):
            continue
        checkpoint = open_checkpoint(name)
        weights += runtime.weight_bytes(checkpoint, STORED if packed_as == checkpoint.gguf_format else packed_as)
        cache += CacheSpec(checkpoint.architecture.layer_groups).size(len(tokens + answer))
    megabytes = [round(size / 1e6) for size in (peak, weights, cache, peak - weights - cache)]
    contest.print_table(
        ["Tokens", "Peak, MB", "Packed weights", "Cache", "The rest"], [[len(tokens + answer), *megabytes]]
    )


if __name__ == "__main__":
    main()
