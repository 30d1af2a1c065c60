import re
import signal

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
