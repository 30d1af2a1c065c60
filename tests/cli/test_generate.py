import json
import re
import signal
import socket
import subprocess

import pytest

from forecheck.cli.flags import read_options
from forecheck.cli.terminal import stats_line
from support.commands import FORECHECK, Terminal, forecheck
from support.models import SMALL
from support.scripts import ids_of

TEXT = "hello wörld\n한국어 🙂"
SEEDED = ["--seed", 1, "--max-tokens", 20, "--ignore-eos"]
OPTIONS = {"seed": 1, "max_tokens": 20, "ignore_eos": True}


def chat(text):
    return [{"role": "user", "content": text}]


def test_standard_output_holds_the_answer_alone(tiny, sibling, engine):
    arguments = ["--model", tiny, "--draft", sibling, "--threads", 1, "--speculation", 3]
    output, messages = forecheck(
        "generate", TEXT, *arguments, *SEEDED, FORECHECK_ISA=engine.info.kernel_path, LC_ALL="C"
    )
    assert output == engine.generate(chat(TEXT), **OPTIONS).text
    first, *_, last = messages.splitlines()
    assert re.search(f"q8_0 weights, {engine.info.kernel_path} kernels, 1 thread,.* draft {sibling}", first)
    assert re.match(r"20 tokens, [\d.]+ tokens/s, \d+ of \d+ guesses accepted \(\d+%\), [\d.]+ tokens per pass", last)
    assert "Cut off" in last


def test_plain_decoding_reports_no_guesses(engine):
    stats = engine.generate(TEXT, speculation="off", **OPTIONS).stats
    assert re.match(r"20 tokens, [\d.]+ tokens/s, prompt of \d+", stats_line(stats, was_cut_off=False))


def test_json_and_every_sampling_flag(tiny, engine):
    options = {"temperature": 1.5, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.2, "logprobs": 2}
    options |= {"frequency_penalty": 0.5, "presence_penalty": -0.5}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--logit-bias", "70=4", "--logit-bias", "71=-inf", "--stop", "zz", "--stop", "yy", "--raw", "--json"]
    flags += ["--stop", "--", "--stop", "-h"]  # A value may look like a flag.
    result = json.loads(forecheck("generate", "hello", "-m", tiny, "--draft", "none", *SEEDED, *flags)[0])
    stops = ["zz", "yy", "--", "-h"]
    expected = engine.generate("hello", logit_bias={70: 4, 71: -float("inf")}, stop=stops, **options, **OPTIONS)
    assert (result["text"], result["token_ids"]) == (expected.text, expected.token_ids)
    assert (result["finish_reason"], result["stats"]["prompt_tokens"]) == ("length", 1)
    assert [entry["logprob"] for entry in result["logprobs"]] == [entry.logprob for entry in expected.logprobs]


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        (TEXT + "\n").encode("utf-8-sig"),
        (TEXT + "\n").replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.replace("\n", "\r").encode("utf-32"),
    ],
    ids=range(5),
)
def test_a_prompt_as_people_save_it(tiny, engine, tmp_path, saved):
    (tmp_path / "prompt.txt").write_bytes(saved)
    expected = engine.generate(chat(TEXT), **OPTIONS).text
    assert forecheck("generate", "-m", tiny, "--prompt-file", tmp_path / "prompt.txt", *SEEDED)[0] == expected
    assert forecheck("generate", "-m", tiny, *SEEDED, stdin=saved)[0] == expected


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        ([], b" \n", "empty"),
        ([], b"ok\ncaf\xe9", "line 2, is not valid UTF-8"),
        (["hi"], b"\x89PNG", "Standard input, line 1, is not valid UTF-8"),
        (["hi", "--prompt-file", "-"], b"", "Standard input is empty"),
        ([], b"x" * 600, "context holds 512"),
        (["--prompt-file", "/absent"], b"", "Cannot read /absent"),
        (["hi", "--prompt-file", "/absent"], b"", "Cannot read /absent"),
        (["hi", "--prediction", "/"], b"", "Cannot read /"),
        (["hi", "--temperature", "nan"], b"", "temperature must be"),
        (["hi", "--max-tokens", "many"], b"", "--max-tokens"),
        (["hi", "--speculation", "fast"], b"", "speculation must be"),
        (["hi", "--logit-bias", "cat"], b"", "42=-5"),
        (["hi", "--logprobs", "2"], b"", "--json"),
        (["hi", "--draft", "/absent"], b"", "no folder"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_exits_with_2(tiny, arguments, stdin, cause):
    output, messages = forecheck("generate", "-m", tiny, *arguments, stdin=stdin, status=2)
    assert output == ""
    assert cause in re.sub(r"\x1b\[[\d;]*m", "", messages)


@pytest.mark.parametrize(("ending", "status"), [("interrupt", 130), ("closed pipe", 0)])
def test_ending_early_is_quiet(ending, status):
    command = [FORECHECK, "generate", "Count.", "-m", SMALL, "--draft", "none", "--ignore-eos", "--temperature", "0"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT) if ending == "interrupt" else process.stdout.close()
        assert process.wait(60) == status
        assert len(process.stderr.read().strip().splitlines()) == 1


def test_a_prediction_file_and_colours(tiny, tmp_path):
    letters = [f"--logit-bias={token}=30" for token in ids_of("abcdefg")]
    arguments = ["generate", "hi", "-m", tiny, *SEEDED, *letters]
    plain, _ = forecheck(*arguments)
    (tmp_path / "expected.txt").write_bytes((plain[:10] + "XY" + plain[10:]).encode("utf-16"))
    output, messages = forecheck(
        *arguments, "--prediction", tmp_path / "expected.txt", "--speculation", 4, "--show-discarded"
    )
    assert output == plain
    spans = re.findall(r"\x1b\[([\d;]+)m(.*?)\x1b\[0m", messages.splitlines()[2])
    assert "".join(text for style, text in spans if style != "31;9") == plain
    assert sum(style == "35" for style, _ in spans) >= 10
    assert any(style == "31;9" and "XY" in text for style, text in spans)


@pytest.mark.parametrize("flags", [[], ["--show-discarded"]])
def test_model_text_is_no_escape_code_on_a_terminal(tiny, flags):
    controls = [f"--logit-bias={token}=30" for token in ids_of("\x1b\x07\r")]
    with Terminal("generate", "hi", "-m", tiny, *SEEDED, *controls, *flags) as terminal:
        shown = re.sub(r"\x1b\[[\d;]+m|\r\n", "", terminal.until("20 tokens"))
    assert "\\x1b" in shown
    assert not re.search("[\x1b\x07\r]", shown)


def test_the_lossy_rule_is_labelled(tiny):
    output, messages = forecheck(
        "generate", "hi", "-m", tiny, *SEEDED, "--accept=threshold", "--threshold=0.5", "--json"
    )
    assert "LOSSY" in messages
    assert json.loads(output)["stats"]["lossy"]


@pytest.mark.parametrize(("late", "status"), [(b"", 0), (b"The notes.", 2)])
def test_a_silent_socket_is_passed_over_but_late_text_is_not(tiny, late, status):
    ours, theirs = socket.socketpair()
    command = [FORECHECK, "generate", "hi", "-m", tiny, "--max-tokens", "2"]
    with ours, theirs, subprocess.Popen(command, stdin=theirs, stderr=subprocess.PIPE, text=True) as process:
        assert "nothing to read" in process.stderr.readline()
        ours.sendall(late)
        assert ("too late" in process.stderr.read(), process.wait(60)) == (bool(late), status)


def test_closed_standard_error_leaves_the_json_clean(tiny):
    command = ["sh", "-c", '"$@" 2>&-', "sh", FORECHECK, "generate", "hi", "-m", tiny, "--max-tokens", "2", "--json"]
    assert json.loads(subprocess.check_output(command, input=b""))["stats"]["prompt_tokens"] > 0


def test_a_warning_of_the_library_is_shown_once_unless_quiet(tiny_of):
    arguments = ["generate", "hello", "-m", tiny_of("qwen3_5_text"), "--max-tokens", 2]
    messages = forecheck(*arguments)[1]
    assert messages.count("lacks the MTP head") == messages.count("warning: Drafting by lookup alone") == 1
    messages = forecheck(*arguments, "--quiet")[1]
    assert "warning" not in messages
    assert "lookup only" in messages


def test_raw_text_and_a_prediction_keep_their_line_endings(tiny, engine, tmp_path):
    code = "if a:\r\n\tb()\rc\r\n"
    (path := tmp_path / "code.py").write_bytes(code.encode("utf-8-sig"))
    arguments = ["generate", "-m", tiny, "--raw", "--json", *SEEDED]
    for output, _ in [forecheck(*arguments, "--prompt-file", path), forecheck(*arguments, stdin=code.encode())]:
        result = json.loads(output)
        assert result["stats"]["prompt_tokens"] == len(engine.encode(code))
        assert result["token_ids"] == engine.generate(code, **OPTIONS).token_ids
    assert read_options({"prediction": path, "template_option": ()})["prediction"] == code
