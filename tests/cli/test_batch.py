"""`generate --prompts`, piped input, and llama.cpp's spellings."""

import json
import os
import signal
import subprocess

import pytest

from forecheck.bench.prompts import parse_prompts
from support.commands import FORECHECK, forecheck
from support.models import edited_copy

FLAGS = ["--temp", 0, "--max-tokens", 8]


def expected(engine, *texts):
    roles = ["system", "user"][-len(texts) :]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    return engine.generate(messages, temperature=0, max_tokens=8).token_ids


def test_each_prompt_gets_its_line_and_a_bad_one_its_error(tiny, engine, tmp_path):
    own = [{"role": "system", "content": "Own."}, {"role": "user", "content": "c"}]
    lines = ['{"id": "x", "prompt": "a"}', '{"prompt": "cut sh', json.dumps({"prompt": "long" * 300}), '{"id": 9}']
    lines += ['{"prompt": "b",}', "", json.dumps({"messages": own}), '{"messages": [7]}', '{"prompt": "b"']
    lines += [json.dumps({"turns": [f"n{i}"]}) for i in range(40)]
    (path := tmp_path / "prompts.jsonl").write_text("\r\n".join(lines), "utf-16")
    output, messages = forecheck("generate", "-m", tiny, "--prompts", path, "--system", "S.", *FLAGS, status=1)
    found = [json.loads(line) for line in output.splitlines()]
    answers = [expected(engine, "S.", "a"), *[None] * 4, expected(engine, "Own.", "c"), None, None]
    assert [each.get("token_ids") for each in found] == answers + [expected(engine, "S.", f"n{i}") for i in range(40)]
    assert [each["id"] for each in found[:4]] == ["x", "2", "3", "9"]
    errors = [each["error"] for each in found if "error" in each]
    assert all(f"line {number}" in error for number, error in zip([2, 3, 4, 5, 8, 9], errors, strict=True))
    assert "6 of 48 prompts" in messages


def test_a_broken_record_of_an_indented_array_is_one_error(tiny):
    text = json.dumps([{"prompt": word, "more": {"a": [1]}} for word in "abc"], indent=2).replace('"b"', "b")
    output, _ = forecheck("generate", "-m", tiny, "--prompts", "-", *FLAGS, stdin=text.encode(), status=1)
    assert ["error" in json.loads(line) for line in output.splitlines()] == [False, True, False]


@pytest.mark.parametrize(
    "text",
    [
        '[{"prompt":"a"},{"prompt":b, "x": {"y": "}"}},{"prompt":"c"}]',
        '{"prompt":"a"}\n{"prompt":"b\n   {"prompt":"c"}',
        '{"prompt":"a"}\n"prompt":"b"}\n{"prompt":"c"}',
        '{"prompt":"a"}\n2+2 is what?\n{"prompt":"c"}',
        '{"prompt":"a"}\n{"prompt":"b"}}\n\ufeff{"prompt":"c", "id": null}',
        json.dumps([{"prompt": word, "task": "t"} for word in "abc"], indent=0).replace('"b"', "b"),
    ],
    ids=range(6),
)
def test_a_broken_record_costs_only_itself(text):
    found = [(each.id, getattr(each, "content", None)) for each in parse_prompts(text, "a.json")]
    assert found == [("1", "a"), ("2", None), ("3", "c")]


def test_a_record_that_never_closes_says_how_far_it_reaches():
    _, broken = parse_prompts('[{"prompt":"a"},{"prompt":"b",{"prompt":"c"}]', "a.json")
    assert broken.error.endswith(""" in line 1, after '{"prompt":"b",{"prompt":"c"}]'.""")


def test_a_bad_option_stops_a_batch_at_once(tiny):
    assert forecheck("generate", "-m", tiny, "--prompts", "-", "--top-p", 2, stdin=b"a\nb\n", status=2)[0] == ""


def test_ctrl_c_ends_a_batch(tiny, tmp_path):
    model = edited_copy(tiny, tmp_path, max_position_embeddings=200_000)
    command = [FORECHECK, "generate", "-m", model, "--prompts", "-", "--ignore-eos"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b"{}\n" + b'{"prompt": "a"}\n' * 100)
        process.stdin.close()
        assert b"has no prompt" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_an_argument_and_piped_input_are_joined_on_request(tiny, engine):
    arguments = ["generate", "Sum:", "-m", tiny, "--json", *FLAGS]
    output, messages = forecheck(*arguments, "--prompt-file", "-", stdin=b"\xef\xbb\xbfa\r\nb\r\n")
    assert json.loads(output)["token_ids"] == expected(engine, "Sum:\n\na\nb")
    assert "is empty" in forecheck(*arguments, "--prompt-file", "-", stdin=b"")[1]
    assert "--prompt-file" not in messages + forecheck(*arguments)[1]


@pytest.mark.parametrize("waiting", [b"", b"notes"])
def test_ignored_input_is_warned_of_and_neither_read_nor_waited_for(tiny, waiting):
    reader, writer = os.pipe()
    os.write(writer, waiting)
    command = [FORECHECK, "generate", "a", "-m", tiny, "--max-tokens", "1"]
    assert b"--prompt-file -" in subprocess.run(command, stdin=reader, capture_output=True, timeout=120).stderr
    os.close(writer)
    assert os.read(reader, 99) == waiting
    os.close(reader)


def test_llama_cpps_spellings_and_an_inline_schema(tiny):
    output, messages = forecheck("generate", "a", "-m", tiny, "-t", 1, "-c", 99, "--json-schema", ' {"const": 7}')
    assert (output.strip(), "1 thread, context 99" in messages) == ("7", True)
    assert "context 512" in forecheck("generate", "a", "-m", tiny, "-t", -1, "--ctx-size", 0, *FLAGS)[1]
    assert "--json-schema, line 1" in forecheck("generate", "a", "-m", tiny, "--json-schema", "{a}", status=2)[1]


def test_bash_completes_commands_flags_and_models(gguf_hub):
    gguf_hub.run("pull", "owner/open:F16")
    script = 'eval "$(forecheck completion bash)"; COMP_WORDS=(forecheck "$@"); COMP_CWORD=$#; '
    script += '_forecheck_completion forecheck; echo "${COMPREPLY[@]}"'
    variables = (
        os.environ | gguf_hub.variables | {"PATH": f"{FORECHECK.removesuffix('/forecheck')}:{os.environ['PATH']}"}
    )
    for typed, offered in [
        ("pu", "pull"),
        ("chat --top-", "--top-k --top-p"),
        ("serve -m Own", "owner/open:tiny-F16.gguf"),
        ("serve -m owner/open :", "tiny-F16.gguf"),  # The words as bash splits them.
        ("serve -m owner/open : t", "tiny-F16.gguf"),
        ("chat --model = own", "owner/open:tiny-F16.gguf"),
    ]:
        command = ["bash", "-c", script, "bash", *typed.split()]
        assert subprocess.run(command, env=variables, capture_output=True, text=True).stdout.strip() == offered
