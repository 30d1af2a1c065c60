import json
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from forecheck import PromptError
from forecheck.bench.prompts import read_prompts
from forecheck.bench.speed import diagnose, run_benchmark
from support.commands import forecheck
from support.scripts import ToyModel, reciting

RECORDS = [
    {"question_id": 7, "category": "[red]qa\x1b", "turns": ["Why\u2028so?", "unused"]},
    {"prompt": "한국어\nline two", "task": "$x^$"},
    {"messages": [{"role": "user", "content": "hi"}]},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.txt", LINES.strip().encode("utf-8-sig")),
        ("a.jsonl", LINES.replace("\n", " \r\n\r\n").encode("utf-16")),
        ("a.json", json.dumps(RECORDS, indent=2).encode()),
    ],
    ids=range(4),
)
def test_json_prompts_as_people_save_them(tmp_path, name, saved):
    (tmp_path / name).write_bytes(saved)
    assert [(prompt.id, prompt.task, prompt.content) for prompt in read_prompts(tmp_path / name)] == [
        ("7", "[red]qa\x1b", "Why\u2028so?"),
        ("2", "$x^$", "한국어\nline two"),
        ("3", "prompts", [{"role": "user", "content": "hi"}]),
    ]


def test_text_prompts(tmp_path):
    (tmp_path / "a.txt").write_bytes("{x} is what?\r\n\r\n[1, 2] é \r\n".encode("utf-16"))
    assert [prompt.content for prompt in read_prompts(tmp_path / "a.txt")] == ["{x} is what?", "[1, 2] é"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES + '\n{"prompt": "cut', "line 5, is not valid JSON"),
        (LINES + '{"answer": 4}', "line 4, has no prompt"),
        (LINES + '{"turns": []}', "line 4, has no prompt"),
        (LINES + "plain words", "line 4, is not valid JSON"),
        ('{\n"prompt":\n}', r"line 1, is not valid JSON .* in line 3"),
        (" \n", "no prompts"),
        ("[]", "no prompts"),
    ],
    ids=range(7),
)
def test_the_line_that_cannot_be_read_is_named(tmp_path, content, cause):
    (tmp_path / "a.jsonl").write_text(content, "utf-8")
    with pytest.raises(PromptError, match=cause):
        read_prompts(tmp_path / "a.jsonl")


def test_the_acceptance_rate_is_that_of_a_single_guess(toy):
    chance = random.Random(0)
    text = chance.choices(range(10, 260), k=500)
    right = [chance.random() < 0.7 for _ in text]
    draft = ToyModel(lambda history: {text[len(history) % 500] if right[len(history) % 500] else 5: 1.0})
    task, overall = run_benchmark(
        toy(reciting(text), draft), [("toy", text[:1])], 4, {"temperature": 0, "max_tokens": 499}
    )
    assert task.acceptance_rate == overall.acceptance_rate == pytest.approx(sum(right) / 500, abs=0.03)
    tokens_per_pass = sum(task.acceptance_rate**power for power in range(5))
    assert task.predicted_speedup == pytest.approx(tokens_per_pass / (1 + 4 * task.draft_cost), rel=0.02)
    assert task.same_text


def test_the_spread_is_of_single_runs_and_the_speed_of_them_all(toy, monkeypatch):
    engine = toy(reciting(list(range(10, 260))))
    seconds = {10: 1.0, 50: 4.0}  # to decode 8 tokens plainly, by the prompt's token

    def stream(prompt, real=engine.stream, **options):
        *chunks, last = real(prompt, **options)
        taken = seconds[prompt[0]] if options.get("speculation") == "off" else 0.5
        return iter([*chunks, replace(last, stats=replace(last.stats, decode_seconds=taken))])

    monkeypatch.setattr(engine, "stream", stream)
    task, _ = run_benchmark(engine, [("toy", [10]), ("toy", [50])], 4, {"temperature": 0, "max_tokens": 9})
    assert (task.plain_speed, task.auto_speedup) == (3.2, 5)
    assert (task.spread["plain_speed"], task.spread["auto_speedup"]) == ((2, 8), (2, 8))


def test_the_costs_of_a_chain_are_relative_to_a_plain_step(toy, monkeypatch):
    engine = toy(reciting(list(range(10, 260))))

    def stream(prompt, real=engine.stream, **options):
        *chunks, last = real(prompt, **options)
        times = {"decode_seconds": 0.8}  # 0.1 s for each token
        if options.get("speculation") == 4:
            times = {"decode_seconds": 0.46, "draft_seconds": 0.16, "drafted": 8, "target_passes": 2}
        return iter([*chunks, replace(last, stats=replace(last.stats, **times))])

    monkeypatch.setattr(engine, "stream", stream)
    task, _ = run_benchmark(engine, [("toy", [10])], 4, {"temperature": 0, "max_tokens": 9})
    assert (task.chain_length, task.draft_cost, task.check_cost) == pytest.approx((4, 0.2, 1.5))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "Memory bandwidth limits"),
        ({"check_cost": 2.6}, "Arithmetic limits .* 2.6 times"),
        ({"draft_cost": 0.3}, "Drafting limits .* 50% of the time"),
        ({"acceptance_rate": 0.2}, "Wrong guesses limit .* 20%"),
        ({"chain_length": 0.3, "check_cost": 1.1}, "lack of guesses"),
        ({"plain_speed": 0}, "too short"),
    ],
)
def test_the_diagnosis_names_the_limit(changes, words):
    figures = {"plain_speed": 20, "chain_length": 4, "acceptance_rate": 0.7, "draft_cost": 0.1, "check_cost": 1.2}
    assert re.search(words, diagnose(SimpleNamespace(**figures | changes)))


def test_the_command(tiny, sibling, tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES, "utf-8")
    arguments = ["bench", "-m", tiny, "--draft", sibling, "--prompts", tmp_path / "a.jsonl", "--max-tokens", 16]
    table, _ = forecheck(*arguments, "--plot", tmp_path / "plot.png")
    assert "[red]qa\\x1b" in table
    assert "Recommendation: --speculation" in table
    assert re.fullmatch(r"[A-Z].* limits? .*, so try .*\.", table.splitlines()[-1])
    assert table.index("overall") < table.index("  lowest") < table.index("  highest")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads(forecheck(*arguments, "--json", "--rounds", 2)[0])
    assert [task["task"] for task in report["tasks"]] == ["[red]qa\x1b", "$x^$", "prompts"]
    assert (report["overall"]["prompts"], report["overall"]["same_text"]) == (6, True)
    assert "ends in .png" in forecheck(*arguments, "--plot", "plot.docx", status=2)[1]


def test_a_prompt_that_does_not_fit_is_named_before_any_is_run(tiny, tmp_path):
    (tmp_path / "a.txt").write_text("short\n" + "x" * 600)
    assert "line 2: The prompt has" in forecheck("bench", "-m", tiny, "--prompts", tmp_path / "a.txt", status=2)[1]


@pytest.mark.parametrize(
    ("name", "content", "cause"), [("a.txt", "# mine\n" + LINES, "line 1"), ("a.csv", "a,b", "table")]
)
def test_what_is_not_plain_text_is_not_taken_for_it(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content, "utf-8")
    with pytest.raises(PromptError, match=cause):
        read_prompts(tmp_path / name)
