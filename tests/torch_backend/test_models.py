"""Many architectures against transformers' own uncached pass and its `generate`."""

import itertools
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from forecheck import Engine, ModelError, Result
from forecheck.backends.protocol import Row
from support import internals
from support.models import SMALL, TORCH_DEVICE, VOCAB_SIZE, edited_copy, write_tiny
from support.scripts import Replay, fix_costs, ids_of, wrong_at

PROMPT = ids_of("hello world, said the owl to the cat")
OPTIONS = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": 0}
CHAINS_ONLY = {"alibi", "alibi by slot", "window by slot", "table by slot", "scale by slot"}


def on_torch(model, draft=None, **arguments):
    return Engine(model, draft, backend="torch", device=TORCH_DEVICE, threads=1, **arguments)


def reference(folder):
    """Logits [tokens, vocabulary] for a list of tokens."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_follows(logits_of, prompt, result):
    logprobs = logits_of(prompt + result.token_ids)[len(prompt) - 1 : -1].log_softmax(-1)
    expected = [row[token].item() for row, token in zip(logprobs, result.token_ids, strict=True)]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=3e-4)


def test_random_trees_in_two_sequences(zoo, kind):
    backend, logits_of, rng = internals.target(on_torch(zoo(kind))).backend, reference(zoo(kind)), random.Random(0)
    assert backend.supports_trees == (kind not in CHAINS_ONLY)
    lineages = {7: [], 8: []}  # for each slot, the (slot, token) of its ancestors and itself
    for _ in range(5):
        rows, texts, lengths = [], [], {sequence: len(slots) for sequence, slots in lineages.items()}
        for sequence, slots in lineages.items():
            for index in range(8):
                parent = len(slots) - 1 if index < 3 else rng.randrange(lengths[sequence], len(slots))
                rows.append(Row(rng.randrange(4, VOCAB_SIZE), sequence, parent if slots else None, index % 3 == 1))
                slots.append([*(slots[parent] if slots else []), (len(slots), rows[-1].token)])
                texts += [[token for _, token in slots[-1]]] * rows[-1].wants_logits
        expected = torch.stack([logits_of(text)[-1] for text in texts])
        torch.testing.assert_close(backend.run(rows).cpu(), expected, atol=3e-4, rtol=0)
        for sequence, slots in lineages.items():
            backend.keep(sequence, lengths[sequence], [slot for slot, _ in slots[-1][lengths[sequence] :]])
            text = list(enumerate(token for _, token in slots[-1]))
            slots[:] = [text[: slot + 1] for slot in range(len(text))]


@pytest.mark.parametrize("kind_of_model", ["llama", "mixed windows", "alibi", "experts"])
def test_every_way_writes_what_generate_does(zoo, kind_of_model):
    folder = zoo(kind_of_model)
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=30, eos_token_id=None)
    engine = fix_costs(on_torch(folder, zoo(kind_of_model, disturbance=0.1)))
    for speculation in ("off", 3, "auto"):
        result = engine.generate(PROMPT, temperature=0, speculation=speculation, **OPTIONS)
        assert PROMPT + result.token_ids == expected[0].tolist()
        assert speculation == "off" or 0 < result.stats.accepted < result.stats.drafted


@pytest.mark.parametrize("kind_of_model", ["window", "mixed windows", "chunks"])
def test_a_rejection_at_each_offset_across_a_window_of_8(zoo, kind_of_model):
    engine, logits_of = on_torch(zoo(kind_of_model)), reference(zoo(kind_of_model))
    prompt, options = PROMPT[:3], OPTIONS | {"max_tokens": 16}
    plain = engine.generate(prompt, speculation="off", **options)
    for offset in range(11):
        drafter = Replay(prompt + plain.token_ids, wrong_at(offset))
        result = engine.generate(prompt, speculation=10, drafter=drafter, **options)
        assert result.token_ids == plain.token_ids
        assert_follows(logits_of, prompt, result)


def test_a_prefix_is_reused_from_far_behind_the_window_and_across_pages(zoo):
    engine, prompt = on_torch(zoo("window")), PROMPT * 10
    engine.generate(prompt, **OPTIONS)
    prompt[150] ^= 1
    result = engine.generate(prompt, **OPTIONS)
    assert result.stats.cached_tokens == 150
    assert_follows(reference(zoo("window")), prompt, result)


def test_a_windowed_layer_reads_only_its_window(zoo):
    engine = on_torch(zoo("window"))
    engine.generate(PROMPT, speculation="off", **OPTIONS)
    ((_, cache),) = internals.torch_sequences(engine).values()
    assert {layer.keys.shape[-2] for layer in cache.layers} == {8}


@pytest.mark.parametrize("kind_of_model", ["mixed windows", "alibi"])
def test_a_model_drafting_for_itself_is_always_right(zoo, kind_of_model):
    engine, prompt = on_torch(zoo(kind_of_model), zoo(kind_of_model)), PROMPT
    for speculation in (4, "off", 4):
        result = engine.generate(prompt, speculation=speculation, **OPTIONS)
        assert result.stats.accepted == result.stats.drafted
        assert result.stats.drafted or speculation == "off"
        prompt = prompt + result.token_ids[:-3]


def test_a_model_that_takes_no_trees_is_given_chains(zoo):
    engine, calls = fix_costs(on_torch(zoo("alibi"), zoo("alibi", disturbance=0.1))), []
    internals.torch_model(engine).register_forward_hook(lambda *arguments: calls.append(1))
    stats = engine.generate(PROMPT, **OPTIONS).stats
    assert stats.accepted > 0
    assert len(calls) == 1 + stats.target_passes


@pytest.mark.parametrize("weights", ["bf16", "f16"])
def test_the_self_check_sees_through_16_bit_rounding(zoo, weights):
    for kind in ["llama", "mixed windows", "experts", "alibi by slot", "window by slot"]:
        engine = on_torch(zoo(kind), weights=weights)
        assert internals.target(engine).supports_trees == (kind not in CHAINS_ONLY)
        assert internals.torch_model(engine).dtype == {"bf16": torch.bfloat16, "f16": torch.float16}[weights]


def test_longrope_keeps_one_set_of_factors(zoo):
    folder = zoo("longrope")
    assert on_torch(folder).info.context == 80
    # transformers turns to the long factors for all of a text that ends past 80, as this one does.
    prompt = (PROMPT * 3)[:70]
    assert_follows(reference(folder), prompt, on_torch(folder, context=200).generate(prompt, **OPTIONS))


@pytest.mark.parametrize("speculation", [16, "auto"])
def test_neither_model_reads_past_its_last_position(tmp_path, speculation):
    target, draft = (write_tiny(tmp_path / str(size), "gpt2", n_positions=size) for size in (64, 20))
    result = fix_costs(on_torch(target, draft), 0, 0).generate(
        PROMPT, speculation=speculation, **OPTIONS | {"max_tokens": None}
    )
    assert len(PROMPT + result.token_ids) == 64
    assert result.stats.drafted > 0
    assert_follows(reference(target), PROMPT, result)


def test_streams_may_overlap(torch_engine, tiny):
    prompts = [PROMPT, PROMPT[:9], [*PROMPT, 77]]
    columns = zip(*(torch_engine.stream(prompt, speculation=3, **OPTIONS) for prompt in prompts), strict=True)
    for prompt, chunks in zip(prompts, zip(*columns, strict=True), strict=True):
        assert_follows(reference(tiny), prompt, Result.from_chunks(chunks))
    torch_engine.clear_cache()
    assert not internals.torch_sequences(torch_engine)


def failing(engine, failure, passes):
    """Makes each of the numbered passes raise between two layers, and removes its number from `passes`."""
    calls = itertools.count()

    def fail(*arguments):
        if (call := next(calls)) in passes:
            passes.remove(call)
            raise failure or torch.empty(1 << 60, dtype=torch.uint8)

    return internals.torch_model(engine).model.layers[1].register_forward_pre_hook(fail)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), ModelError),
        (RuntimeError("MPS backend out of memory"), ModelError),
        (None, ModelError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
    ids=["cuda", "mps", "cpu", "interrupt"],
)
def test_a_failure_between_two_layers_leaves_the_engine_usable(torch_engine, tiny, failure, raised):
    cause = "memory" if raised is ModelError else None
    # The pass that runs out of memory is tried again, so it has to fail twice.
    with failing(torch_engine, failure, {3, 4}), pytest.raises(raised, match=cause):
        fix_costs(torch_engine).generate(PROMPT, **OPTIONS)
    assert_follows(reference(tiny), PROMPT, torch_engine.generate(PROMPT, **OPTIONS))


def test_a_request_outlives_one_pass_without_memory(torch_engine, tiny):
    passes = {3}
    with failing(torch_engine, torch.OutOfMemoryError("CUDA out of memory"), passes):
        assert_follows(reference(tiny), PROMPT, fix_costs(torch_engine).generate(PROMPT, **OPTIONS))
    assert not passes


def test_threads_apply_to_each_engine(tiny):
    before, engines = (
        torch.get_num_threads(),
        {count: Engine(tiny, None, backend="torch", threads=count) for count in (3, 1)},
    )
    for count, engine in engines.items():
        seen, model = [], internals.torch_model(engine)
        model.register_forward_hook(lambda *arguments, seen=seen: seen.append(torch.get_num_threads()))
        engine.generate(PROMPT, max_tokens=1)
        assert seen == [count]
    torch.set_num_threads(before)


def test_a_real_model_writes_the_native_text_for_a_seed():
    prompt, options = [{"role": "user", "content": "Name three rivers."}], {"seed": 0, "max_tokens": 16, "top_p": 0.9}
    ours, native = (Engine(SMALL, None, backend=backend, weights="f32", threads=1) for backend in ("torch", "native"))
    assert ours.generate(prompt, **options).text == native.generate(prompt, **options).text


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("mamba", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 32, "intermediate_size": 32}),
        ("rwkv", {}),
        ("bert", {"intermediate_size": 32, "eos_token_id": 2}),  # It attends both ways.
    ],
)
@pytest.mark.parametrize("weights", ["f32", "bf16"])
def test_a_model_that_cannot_roll_back_is_refused(tmp_path, architecture, settings, weights):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    with pytest.raises(ModelError, match=f"{architecture}.*cannot roll back"):
        Engine(write_tiny(tmp_path, architecture, **sizes | settings), weights=weights, backend="torch")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "homemade"}, "'homemade'.*own code is never run"),
        ({"model_type": "t5"}, "no causal model"),
        ({"model_type": None}, "architecture None"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "quantization_config"),
        ({"hidden_size": "72"}, "cannot load.*hidden_size"),
        ({"hidden_size": 96}, "wrong shape"),
        ({"num_hidden_layers": 1}, "has a tensor model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 4_000_000}, "4000000 layers"),
        ({"intermediate_size": 4_000_000_000}, "GB of memory.*bf16 weights"),
    ],
    ids=str,
)
def test_an_unusable_config(tiny, tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        on_torch(edited_copy(tiny, tmp_path, **changes))


def test_no_kernel_is_fetched_from_the_hub(tiny, monkeypatch):
    asked = []
    monkeypatch.setattr("transformers.PreTrainedModel.set_use_kernels", lambda model, use, *rest: asked.append(use))
    on_torch(tiny)
    assert not any(asked)


def test_a_config_cannot_name_code_or_a_pickle(tiny, tmp_path):
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = edited_copy(
        tiny, tmp_path, auto_map=names, transformers_weights="adapter_model.bin", attn_implementation="own/kernel"
    )
    (folder / "own.py").write_text("raise SystemExit")
    (folder / "adapter_model.bin").write_text("no pickle")
    assert_follows(reference(tiny), PROMPT, on_torch(folder).generate(PROMPT, **OPTIONS))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="convert them to safetensors"):
        on_torch(folder)


def test_requests_that_overlap_and_share_a_prefix_equal_their_solo_runs(zoo, kind):
    engine, options = on_torch(zoo(kind)), {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    batch = [[*PROMPT, *PROMPT, last] for last in (9, 10, 11)]
    together = engine.generate_batch(batch, **options)
    assert [result.stats.cached_tokens for result in together] == [0, 2 * len(PROMPT), 2 * len(PROMPT)]
    for prompt, result in zip(batch, together, strict=True):
        engine.clear_cache()
        alone = engine.generate(prompt, prompt_logprobs=0, **options)
        assert result.token_ids == alone.token_ids
    expected = reference(zoo(kind))(prompt)[-2].log_softmax(-1)[prompt[-1]]
    assert alone.prompt_logprobs[-1].logprob == pytest.approx(expected.item(), abs=3e-4)


@pytest.mark.parametrize(("model", "has_trees"), [("scale by slot", False), ("chunks", True), ("experts", True)])
def test_rounding_does_not_hide_a_scale_that_follows_the_caches_length(zoo, model, has_trees):
    assert internals.target(on_torch(zoo(model), weights="bf16")).supports_trees == has_trees
