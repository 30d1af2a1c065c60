import json
import math
import re
import signal
from pathlib import Path

from support.commands import Terminal, forecheck
from support.models import SMALL, edited_copy

GREEDY = ["--temperature", 0, "--max-tokens", 12]


def test_turns_build_on_each_other_and_reuse_the_cache(real_engine):
    typed = b"\xef\xbb\xbfName a \\\r\nfruit.\r\n\nAnd another?\n/clear\nAnd another?\n/exit\nnever read\n"
    output, messages = forecheck("chat", "-m", SMALL, "--system", "Be brief.", *GREEDY, stdin=typed)

    def answer(*turns):
        roles = ["system", "user", "assistant", "user"]
        history = [{"role": role, "content": text} for role, text in zip(roles, ["Be brief.", *turns], strict=False)]
        return real_engine.generate(history, temperature=0, max_tokens=12).text

    first = answer("Name a \nfruit.")
    assert (
        output
        == f"{first}\n{answer('Name a ' + chr(10) + 'fruit.', first, 'And another?')}\n{answer('And another?')}\n"
    )
    prompts = re.findall(r"prompt of (\d+)(?: \((\d+) cached)?", messages)
    assert int(prompts[1][1]) > int(prompts[0][0])


def test_line_editing_and_ctrl_c(real_engine):
    expected = real_engine.generate([{"role": "user", "content": "Count to ten."}], temperature=0, max_tokens=6).text
    with Terminal("chat", "-m", SMALL, "--temperature", 0, "--ignore-eos") as terminal:
        terminal.until("> ")
        terminal.type("to ten.\x01Count \n")  # Ctrl-A goes to the start of the line.
        terminal.until(expected.replace("\n", "\r\n"))
        terminal.process.send_signal(signal.SIGINT)
        terminal.until("Stopped.")
        terminal.until("> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0


def test_a_message_that_does_not_fit_loses_nothing_else(tiny):
    _, messages = forecheck("chat", "-m", tiny, *GREEDY, stdin=b"hi\n" + b"x" * 600 + b"\nbad \xff\nagain\n")
    assert re.search(r"prompt of.*context holds 512.*not valid Unicode.*cached", messages, re.DOTALL)


def test_problems_are_reported_before_anything_is_typed(tiny, tmp_path):
    assert "top_p" in forecheck("chat", "-m", tiny, "--top-p", 2, status=2)[1]
    bare = edited_copy(tiny, tmp_path, "tokenizer_config.json", chat_template=None)
    assert "no chat template" in forecheck("chat", "-m", bare, status=2)[1]


def chatting(model, *lines, flags=GREEDY):
    return forecheck("chat", "-m", model, *flags, stdin="".join(f"{line}\n" for line in lines).encode())


def saved(path):
    return json.loads(path.read_text("utf-8"))


def test_the_system_prompt_and_options_can_be_changed(tiny, engine):
    settings = ["/system Be brief.", "/set parameter top_k 5", "/set temp 2", "/set seed 3", "/set top-p 7"]
    settings += ["/set colour red", "/set seed x", "/set ignore-eos", "/set", "/help"]
    output, messages = chatting(tiny, *settings, "/etc/hosts?", "/clear", "/unset system", "/unset top_k", "b")
    options = {"temperature": 2, "seed": 3, "max_tokens": 12, "ignore_eos": True}
    first = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "/etc/hosts?"}]
    second = engine.generate([{"role": "user", "content": "b"}], **options)
    assert output == f"{engine.generate(first, top_k=5, **options).text}\n{second.text}\n"
    assert re.search(r"error: top_p.*no option 'colour'.*error: /set seed.*top_k 5.*/retry", messages, re.DOTALL)


def test_retry_replaces_an_answer_and_undo_takes_a_turn_back(tiny, tmp_path):
    first, second, third = (tmp_path / f"{name}.json" for name in "abc")
    typed = ["/retry", "a", "b", f"/save {first}", "/retry", f"/save {second}", "/undo", f"/save '{third}'"]
    assert "no message yet" in chatting(tiny, *typed, flags=["--seed", 1, "--max-tokens", 30, "--ignore-eos"])[1]
    before, after, undone = (saved(path)["messages"] for path in (first, second, third))
    assert (len(after), after[:3], undone) == (4, before[:3], before[:2])
    assert after[3] != before[3]


def test_undo_after_a_refused_message_takes_back_only_that(tiny, tmp_path):
    chatting(tiny, "a", "x" * 600, "/undo", '/set stop "a b"', f"/save {tmp_path}/a.json")
    stored = saved(tmp_path / "a.json")
    assert (len(stored["messages"]), stored["options"]["stop"]) == (2, ["a b"])


def test_a_saved_chat_of_version_1_goes_on_whole(tiny, engine, tmp_path):
    stored = saved(original := Path(__file__).with_name("saved") / "version_1.json")
    (path := tmp_path / "my chat.json").write_text(original.read_text("utf-8").replace("\n", "\r\n"), "utf-16")
    output, _ = chatting(tiny, f"/load {path}", f"/save {path}", "More?", flags=[])
    messages = [{"role": "system", "content": "Sé breve."}, *stored["messages"], {"role": "user", "content": "More?"}]
    assert output == engine.generate(messages, temperature=0, max_tokens=9, logit_bias={7: -math.inf}).text + "\n"
    assert saved(path) == stored | {"model": str(tiny)}


def test_saving_and_loading_lose_nothing(tiny, tmp_path):
    others = {"notes.txt": "My notes", "later.json": '{"format": "forecheck-chat", "version": 2}'}
    others["damaged.json"] = '{"format": "forecheck-chat", "version": 1, "messages": 3}'
    others["number.json"] = "9" * 5000
    for name, text in others.items():
        (tmp_path / name).write_text(text)
    tries = [f"/{verb} {tmp_path / name}" for name in [*others, "absent/chat.json"] for verb in ("save", "load")]
    _, messages = chatting(tiny, "a", "/set logit-bias 7=-inf", *tries, "/save", f"/save {tmp_path}/chat.json")
    assert (messages.count("error:"), messages.count("needs a later Forecheck")) == (11, 2)
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.name != "chat.json"} == others
    assert len(saved(tmp_path / "chat.json")["messages"]) == 2
    assert "Infinity" not in (tmp_path / "chat.json").read_text()


def test_a_block_is_one_message_however_it_comes(tiny, tmp_path):
    block = "def f():\n\treturn 1\n\n/clear\nend"
    ways = [f"\x1b[200~{block}\x1b[201~\r", block.replace("\n", "\r") + "\r"]
    with Terminal("chat", "-m", tiny, *GREEDY) as terminal:
        for way in ways:
            terminal.until("> ")
            terminal.type(way)
            terminal.until("prompt of")
        terminal.until("> ")
        terminal.type(f"/save {tmp_path}/pasted.json\r")
        terminal.until("Saved 4 messages")
    chatting(tiny, f'"""\n{block}\n"""', f"/save {tmp_path}/quoted.json")
    turns = saved(tmp_path / "pasted.json")["messages"] + saved(tmp_path / "quoted.json")["messages"]
    assert [each["content"] for each in turns[::2]] == [block] * 3
