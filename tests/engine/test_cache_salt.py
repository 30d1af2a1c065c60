"""With a `cache_salt`, nothing that a request can observe tells it whether one more guessed token is right."""

import random

import pytest

from forecheck import Engine, OptionError
from support import internals, templates
from support.models import END, OTHER_MERGES, byte_tokenizer, edited_copy, write_tiny
from support.scripts import fix_costs, outcome
from support.structures import with_tags

TEXT = random.Random(0).choices(range(10, 260), k=2000)
WRONG, FILLER = 9, 8  # tokens that TEXT lacks
OPTIONS = {"seed": 3, "max_tokens": 6, "ignore_eos": True, "logprobs": 2, "speculation": 2, "cache_salt": "a"}
# Full attention, sliding windows and recurrent states each have their own way to restore a prefix.
ARCHITECTURES = ["llama", "gemma4_text", "qwen3_5_text"]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def pair(request, tmp_path_factory):
    def write(disturbance):
        settings = {"disturbance": disturbance, "max_position_embeddings": 2048}
        return write_tiny(tmp_path_factory.mktemp("model"), request.param, **settings)

    return write(0), write(0.1)


@pytest.fixture
def engine(pair):
    return fix_costs(Engine(*pair, threads=1))


def reused(engine, prompt, **options):
    return engine.generate(prompt, **OPTIONS | options).stats.cached_tokens


def observed(engine, victim, guesses, monkeypatch):
    """What a client can observe of each guess: its cached tokens, what each model restored, and the metrics."""
    engine.clear_cache()
    engine.generate(victim, **OPTIONS)
    restored, seen = [], []
    with monkeypatch.context() as patch:
        for kv_cache in internals.models(engine).kv_caches:

            def check_out(cache, tokens, real=kv_cache.check_out):
                restored.append(real(cache, tokens))
                return restored[-1]

            patch.setattr(kv_cache, "check_out", check_out)
        for guess in guesses:
            count = reused(engine, guess, max_tokens=3, logit_bias={FILLER: 1e4})
            seen.append((count, engine.status.cached_texts, len(internals.draft(engine).kv_cache.idle)))
    return seen, restored


@pytest.mark.parametrize("known", [5, 64, 100, 126, 700])
def test_a_right_guess_looks_like_a_wrong_one(engine, known, monkeypatch):
    """A guess is sent again, shortened and lengthened, since the first try might leave a trace for the others."""

    def tries(token):
        guess = [*TEXT[:known], token]
        return [guess, guess, [*guess, FILLER], guess[:-1], [*guess, *[FILLER] * 200], guess]

    right, wrong = (observed(engine, TEXT[:750], tries(token), monkeypatch) for token in (TEXT[known], WRONG))
    assert right == wrong


@pytest.mark.parametrize("context", [2048, 200])
@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_drafts_cache_does_not_tell_a_right_guess_from_a_wrong_one(tiny, tmp_path, context, is_foreign, monkeypatch):
    """A draft with a short context caches only the end of a sequence."""
    draft = edited_copy(tiny, tmp_path, max_position_embeddings=context)
    if is_foreign:
        byte_tokenizer(OTHER_MERGES).save(str(draft / "tokenizer.json"))
    engine, text = Engine(tiny, draft, threads=1), "".join(random.Random(1).choices("fgijkmnpq", k=290))
    right, wrong = (observed(engine, text, [text[:270] + end + "zzzz"], monkeypatch) for end in (text[270], "z"))
    assert right == wrong
    assert right[1] == [256, 256 if context == 2048 else 156]


def test_reuse_ends_at_a_page_a_closed_message_or_a_whole_prompt_or_answer(tiny):
    engine, prompt = Engine(tiny, None), [*TEXT[:80], END, *TEXT[81:150]]
    for length, expected in [(63, 0), (64, 64), (80, 64), (81, 81), (127, 81), (149, 128), (155, 150), (156, 155)]:
        engine.clear_cache()
        whole = prompt + engine.generate(prompt, **OPTIONS).token_ids
        assert reused(engine, [*whole[:length], WRONG]) == expected
    assert reused(engine, prompt) == 149


def test_without_a_salt_reuse_ends_anywhere(tiny):
    engine = Engine(tiny, None)
    assert [reused(engine, [*TEXT[:100], last], cache_salt=None) for last in (7, 8)] == [0, 100]


def test_a_conversation_keeps_its_reuse(engine, pair):
    """Every other turn leaves out the answer, as a template does with a thought."""
    reference, history, opening = Engine(pair[0], None), [*TEXT[:70], END], TEXT[1900:1903]
    for turn in range(1, 9):
        history += [*TEXT[100 * turn : 100 * turn + 90], END]
        result = engine.generate(history + opening, **OPTIONS)
        assert outcome(result) == outcome(reference.generate(history + opening, **OPTIONS | {"cache_salt": None}))
        assert result.stats.cached_tokens >= (len(history) - 93 if turn > 1 else 0)
        assert reused(engine, history + opening) == len(history) + len(opening) - 1
        history += [*opening, *result.token_ids, END] if turn % 2 else [WRONG]


def test_a_growing_sequence_is_cached_once_and_its_prompts_stay_reusable(tiny):
    engine, text = Engine(tiny, None), []
    for turn in range(5):
        text += TEXT[30 * turn : 30 * turn + 30]
        text += engine.generate(text, **OPTIONS).token_ids
    assert engine.status.cached_texts == 1
    assert reused(engine, text[:30]) == 29


@pytest.mark.parametrize(("template", "closing"), [(templates.MISTRAL, "[/INST]"), (templates.HARMONY, "<|stop|>")])
def test_a_message_may_close_with_another_token_than_an_end_token(tiny, tmp_path, template, closing):
    tokenizer = with_tags("special", byte_tokenizer, template)
    tokenizer.add_special_tokens([closing])
    folder = write_tiny(tmp_path, vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(folder / "tokenizer.json"))
    engine = Engine(folder, None, chat_template=template)
    chats = [
        [{"role": "user", "content": "hi"}, {"role": "assistant", "content": text}, {"role": "user", "content": "so"}]
        for text in ("yes sir", "yes madam")
    ]
    expected = engine.encode(chats[0]).index(tokenizer.token_to_id(closing)) + 1
    assert [reused(engine, chat) for chat in chats] == [0, expected]


def test_salts_share_nothing(engine):
    salts = ["a", "b", None, "a", "b", None]
    assert [reused(engine, TEXT[:200], cache_salt=salt) for salt in salts] == [0, 0, 0, 199, 199, 199]


def test_requests_wait_for_a_prefill_only_up_to_a_boundary(pair):
    def passes(guess):
        engine, batch = Engine(pair[0], None, threads=1), [TEXT[:600], guess + [WRONG] * (420 - len(guess))]
        results = engine.generate_batch(batch, **OPTIONS | {"speculation": "off"})
        return engine.status.passes, results[1].stats.cached_tokens

    assert passes(TEXT[:60]) == passes(TEXT[:1])
    assert passes(TEXT[:380]) == passes(TEXT[:321])
    assert passes(TEXT[:380])[1] == 320


def test_where_an_answer_was_cancelled_is_no_boundary(tiny):
    engine = Engine(tiny, None)
    stream = engine.stream(TEXT[:10], **OPTIONS | {"max_tokens": 40, "speculation": "off", "logit_bias": {FILLER: 1e4}})
    answer = [next(stream).token_id for _ in range(20)]
    assert reused(engine, TEXT[:10] + answer[:15] + [WRONG]) == 10
    stream.close()
    assert reused(engine, TEXT[:10] + answer + [WRONG]) == 10


def test_the_disk_follows_the_same_rules(pair, tmp_path):
    def after_a_restart(prompt, **options):
        with Engine(pair[0], None, threads=1, prompt_cache=tmp_path) as engine:
            return reused(engine, prompt, **options)

    prompt = TEXT[:300]
    assert [after_a_restart(prompt, cache_salt=salt) for salt in ("a", "b", None)] == [0, 0, 0]
    assert [after_a_restart([*prompt[:known], WRONG, WRONG]) for known in (298, 299, 300)] == [256] * 3


def test_lookup_finds_only_the_answers_of_its_own_salt(tiny):
    def looked_up(salt):
        options = OPTIONS | {"max_tokens": 60, "speculation": "auto", "temperature": 2, "cache_salt": salt}
        return engine.generate(TEXT[:10], **options).stats.accepted

    engine = fix_costs(Engine(tiny, None))
    first = looked_up("a")
    assert [looked_up("b"), looked_up(None)] == [first, first]
    assert looked_up("a") > first + 30


@pytest.mark.parametrize("salt", ["", 7, b"a"])
def test_a_bad_salt_is_refused(shared_engine, salt):
    with pytest.raises(OptionError, match="cache_salt"):
        shared_engine.generate("a", cache_salt=salt)
