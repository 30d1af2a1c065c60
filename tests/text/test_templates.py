"""A prompt equals transformers' if that shows every message. Otherwise it is repaired to show them all."""

import json
import random
from os.path import commonprefix

import pytest

from forecheck import Engine, Infill, ModelError, PromptError
from forecheck.text.chat.encoder import ChatEncoder
from forecheck.text.chat.jinja_template import JinjaTemplate
from forecheck.text.structured.settings import check_structure
from support import commands, templates
from support.gguf_files import write_gguf
from support.models import TEMPLATE, byte_tokenizer, edited_copy, write_tiny
from support.scripts import ToyModel, toy_engine
from support.structures import LLAMA_STYLE, QUESTION, tool
from support.templates import transformers_tokenizer

TOOLS = [tool("weather", {"type": "object", "properties": {"city": {"type": "string"}}}, description="Today's.")]
TOKENIZER = byte_tokenizer()
each_template = pytest.mark.parametrize("template", templates.ALL.values(), ids=templates.ALL)


def our_renderer(template):
    encoder = ChatEncoder(TOKENIZER, JinjaTemplate(template, {"bos_token": "<s>", "eos_token": "<|end|>"}))

    def render(messages, **options):
        return TOKENIZER.decode(encoder.encode(messages, check_structure(options), None)[0], False)

    return render


def transformers_prompt(template, messages, **options):
    reference = transformers_tokenizer(TOKENIZER, template, bos_token="<s>")
    return reference.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True} | options)


def exchange(number, calls=1, ids="call{}{:04d}", **fields):
    keys = [ids.format(index, number) for index in range(calls)]
    made = [
        {"id": k, "type": "function", "function": {"name": "weather", "arguments": {"city": f"<{k}>"}}} for k in keys
    ]
    results = [{"role": "tool", "tool_call_id": key, "content": f"<{key} done>"} for key in keys]
    return [{"role": "assistant", "content": "", "tool_calls": made, **fields}, *results]


def random_conversation(rng):
    messages = []
    for number in range(rng.randint(1, 6)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "tool", "calls", "calls"])
        if role == "calls":
            fields = rng.choice([{}, {"content": f"<so {number}>"}]) | rng.choice([{}, {"reasoning_content": "Hm."}])
            messages += exchange(number, rng.randint(1, 2), rng.choice(["call{}{:04d}", "call_{}_{}"]), **fields)
        else:
            messages.append({"role": role, "content": f"<{number}>"})
    return messages


def shows_all(prompt, messages):
    calls = [call["function"]["arguments"]["city"] for each in messages for call in each.get("tool_calls", ())]
    return all(text in prompt for text in calls + [each["content"] for each in messages])


@pytest.mark.parametrize("template", [*templates.ALL.values(), LLAMA_STYLE], ids=[*templates.ALL, "llama"])
def test_any_conversation(template):
    rng, render, equal = random.Random(0), our_renderer(template), 0
    reference = transformers_tokenizer(TOKENIZER, template, bos_token="<s>")
    for _ in range(150):
        messages = random_conversation(rng)
        assert shows_all(prompt := render(messages, tools=TOOLS), messages), messages
        known = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        try:
            expected = reference.apply_chat_template(known, TOOLS, add_generation_prompt=True, tokenize=False)
        except Exception:
            continue
        if shows_all(expected, messages):
            assert prompt == expected
            equal += 1
    assert equal > 8


@each_template
def test_ten_rounds_keep_the_prefix(template):
    render, messages = our_renderer(template), [{"role": "system", "content": "Be brief."}, *QUESTION]
    for number in range(10):
        before, messages = render(messages, tools=TOOLS), messages + exchange(number, 2, "call_{}_{}")
        assert commonprefix([before, after := render(messages, tools=TOOLS)]) == before  # noqa: RUF071
        assert "Be brief." in after


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (
            templates.GRANITE,
            '<|tool_call|>[{"name": "weather", "arguments": {"city": "<call00001>"}}]<|end|><|turn|>tool',
        ),
        (templates.PYTHONIC, '<|tool_call_start|>[weather(city="<call00001>")]<|tool_call_end|><|end|><|turn|>tool'),
    ],
)
def test_calls_that_a_template_leaves_to_its_users_are_in_its_models_format(template, written):
    assert written in our_renderer(template)([*QUESTION, *exchange(1)], tools=TOOLS)


def test_a_call_that_was_cut_short_or_inside_a_character():
    def shown(arguments):
        answer = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}
        return our_renderer(templates.XML)([*QUESTION, answer], tools=TOOLS)

    assert '{"city": "Os' in shown('{"city": "Os')
    assert "\na\ufffd\n" in shown('{"city": "a\\ud83d"}') and "\n🙂\\ud83d\n" in shown(
        json.dumps({"city": "🙂\\ud83d"})
    )


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "a"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
        {"type": "reasoning", "reasoning": "Hm."},
    ],
)
def test_a_part_reaches_the_template_as_reasoning(part):
    def answered(**fields):
        return [*QUESTION, {"role": "assistant", "content": "So.", **fields}, *QUESTION]

    text = {"type": "text", "text": "So."}
    for template in (templates.XML, templates.HARMONY):
        assert our_renderer(template)(answered(content=[part, text])) == transformers_prompt(
            template, answered(reasoning_content="Hm.")
        )
    assert "[THINK]Hm.[/THINK]So." in our_renderer(templates.MISTRAL)(answered(content=[part, text]))


@each_template
@pytest.mark.parametrize("begun", ["It is", "It is "])
def test_a_continued_message_and_no_generation_prompt(template, begun):
    messages = [*QUESTION, {"role": "assistant", "content": begun}]
    for options in ({"continue_final_message": True}, {}):
        options |= {"add_generation_prompt": False}
        assert our_renderer(template)(messages, **options) == transformers_prompt(template, messages, **options)


def test_a_template_for_tools_is_used_with_them(tiny, tmp_path):
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": templates.NEMO}]
    listed = edited_copy(tiny, tmp_path / "listed", "tokenizer_config.json", chat_template=named)
    saved = edited_copy(tiny, tmp_path / "saved")
    (saved / "additional_chat_templates").mkdir()
    (saved / "additional_chat_templates" / "tool_use.jinja").write_text(templates.NEMO)
    converted = write_gguf(tiny, tmp_path / "a.gguf", metadata={"tokenizer.chat_template.tool_use": templates.NEMO})
    for engine in (Engine(model, None) for model in (listed, saved, converted)):
        assert engine.decode(engine.encode(QUESTION, tools=TOOLS)) == transformers_prompt(
            templates.NEMO, QUESTION, tools=TOOLS
        )
        assert engine.decode(engine.encode(QUESTION)) == transformers_prompt(TEMPLATE, QUESTION)


def test_a_template_that_is_only_a_name():
    messages = [{"role": "system", "content": "A"}, *QUESTION, {"role": "assistant", "content": "B"}]
    assert (
        our_renderer("mistral-v7-tekken")(messages) == "<s>[SYSTEM_PROMPT]A[/SYSTEM_PROMPT][INST]hello[/INST]B<|end|>"
    )
    assert our_renderer("chatml\n")(QUESTION) == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    with pytest.raises(ModelError, match=r"only the name 'vicuna'.*--chat-template"):
        our_renderer("vicuna")(QUESTION)


def test_a_template_may_be_supplied(tiny, tmp_path):
    bare = edited_copy(tiny, tmp_path / "bare", "tokenizer_config.json", chat_template=None)
    (file := tmp_path / "own.jinja").write_text("{% for m in messages %}\r\n{{ m.content }}!{% endfor %}", "utf-8-sig")
    for model in (tiny, bare):
        output = commands.forecheck(
            "generate", "hello", "-m", model, "--chat-template", file, "--max-tokens", 1, "--json"
        )
        assert json.loads(output[0])["stats"]["prompt_tokens"] == len(TOKENIZER.encode("hello!"))


def test_filling_in_the_middle(tmp_path, engine):
    tokenizer, folder = byte_tokenizer(), write_tiny(tmp_path / "coder", vocab_size=300)
    tokenizer.add_tokens([f"<|{name}|>" for name in ("fim_prefix", "fim_suffix", "fim_middle", "repo_name")])
    tokenizer.add_special_tokens(["<|file_sep|>", "<|fim_pad|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    prompt = Infill("a<|fim_middle|>", "b<|end|>", [("x.py", "c")])
    for model in (folder, write_gguf(folder, tmp_path / "coder.gguf")):
        for end in map(tokenizer.token_to_id, ["<|file_sep|>", "<|fim_pad|>"]):
            toy = ToyModel(lambda history, end=end: {end if history[-1] == 70 else 70: 1.0})
            toy.vocab_size = 300
            coder = toy_engine([model], toy)
            assert coder.generate(prompt, max_tokens=9).token_ids == [70, end]
        tokens = coder.encode(prompt)
        assert coder.decode(tokens) == (
            "<|repo_name|>myproject\n<|file_sep|>x.py\nc<|file_sep|>filename\n"
            "<|fim_prefix|>a<|fim_middle|><|fim_suffix|>b<|end|><|fim_middle|>"
        )
        assert tokens.count(tokenizer.token_to_id("<|fim_middle|>")) == 1 and min(tokens) > 3
    with pytest.raises(PromptError, match="no tokens for filling in"):
        engine.generate(prompt)
