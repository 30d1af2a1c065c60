"""Markdown, and text that must stay text."""

from itertools import pairwise

from selenium.webdriver import Keys
from starlette.responses import Response

from forecheck.server.routes.chat_page.markdown import MAX_CHARACTERS
from page.stage import DONE, MARKDOWN, MARKUP, Stream, ending, token
from support.browsers import eventually

CODE = 'if a < b:\n    print("*😀*")'
SAMPLE = f"""# Title

Some **bold** and `code`,\r
on two lines. 😀

3. three

4. four
   - inner

| Name | Size |
| --- | ---: |
| a | 1 |

```python
{CODE}
```

> A [link](https://example.com/a).
"""


def test_markdown_is_rendered_and_its_code_can_be_copied(user, stage):
    stage.say(SAMPLE)
    user.ask("hello")
    user.sees(
        ".prose :is(h3, strong, p code, ul li, th, td)", ["Title", "bold", "code", "inner", "Name", "Size", "a", "1"]
    )
    assert user.each(".prose ol", "[e.start, e.children.length]") == [[3, 2]]
    assert user.each(".prose td", "getComputedStyle(e).textAlign") == ["start", "right"]
    assert user.texts(".code span, .code pre") == ["python", CODE]

    def pasted(selector):
        user.fill("Message", "")
        user.find(selector).click()
        user.sees(selector, ["Copied"])
        user.control("Message").click()
        user.press("v", Keys.CONTROL)
        return eventually(lambda: user.value("Message"))

    assert pasted(".code button") == CODE
    # As on a page that came over plain HTTP from another machine.
    user.run("delete Navigator.prototype.clipboard")
    assert pasted(".actions button:first-child") == SAMPLE.replace("\r", "")


def test_a_stream_ends_as_the_whole_text_would_and_sends_only_its_end(user, stage):
    stream = stage.stream()
    user.begin("hello")
    cuts = [0, *(SAMPLE.index(mark) + 1 for mark in ["\r", "4", "-:", "print", "[link"]), len(SAMPLE)]
    for start, end in pairwise(cuts):
        stream.add(token(SAMPLE[start:end]))
        eventually(
            lambda: stage.bodies[MARKDOWN],
            lambda all, tail=SAMPLE[end - 1]: all and all[-1]["text"].endswith(tail.replace("\r", "\n")),
        )
    stream.add(ending(), DONE)
    user.sees(".prose a", ["link"])
    assert stage.bodies[MARKDOWN][-1]["text"].startswith("```python")
    streamed = user.each(".prose", "e.innerHTML")
    user.await_saving()
    user.reload()
    eventually(lambda: user.each(".prose", "e.innerHTML"), streamed)


def test_a_selection_survives_in_growing_code(user, stage):
    stream = stage.stream(token("```\nfirst line\n"))
    user.begin("hello")
    user.sees(".code pre", ["first line"])
    user.run("const text = shown('.code code')[0].firstChild; getSelection().setBaseAndExtent(text, 0, text, 5)")
    stream.add(token("second line\n```"), ending(), DONE)
    user.sees(".code pre", ["first line\nsecond line"])
    assert user.run("return getSelection().toString()") == "first"


def test_text_is_shown_plain_only_while_the_route_fails_or_hangs(user, stage):
    stream = stage.stream(token("*One*"))
    user.begin("hello")
    user.sees(".prose em", ["One"])
    stage.fixed_replies[MARKDOWN] = Response(status_code=500)
    stream.add(token(" *two*"))
    user.sees(".prose", ["One *two*"])
    del stage.fixed_replies[MARKDOWN]
    user.sees(".prose", ["One two"])
    stream.add(token(" *three*"))
    user.sees(".prose", ["One two three"])
    stage.fixed_replies[MARKDOWN] = Stream()
    stream.add(token(" *four*"), ending(), DONE)
    user.sees(".prose", ["One two three *four*"])


def test_a_finished_answer_is_rendered_when_the_server_is_back(user, stage):
    stream = stage.stream()
    user.begin("hello")
    user.cut_off_server()
    stream.add(token("*Half*"), None)
    user.sees(".plain", ["*Half*"])
    user.reconnect_server()
    user.sees(".prose em", ["Half"])


def test_a_long_text_is_parsed_in_parts_and_no_part_of_a_huge_block_is_lost(user, stage):
    paragraphs = [f"{number} {'word ' * 200}end" for number in range(100)]
    huge = "*" + "long " * (MAX_CHARACTERS // 4) + "end*"
    stage.say("\n\n".join([*(f"*{paragraph}*" for paragraph in paragraphs), huge]))
    user.ask("hello")
    user.sees(".prose em", paragraphs)
    # The block is parsed as far as the limit, where a line ends, and the rest follows as it is.
    user.sees(".plain", "long end*")
    assert " ".join(user.texts(".prose p")[100:]).replace(" ", "") == huge.replace(" ", "")


def test_markup_stays_text_everywhere(user, stage):
    stage.stream(token("", discarded="early", reasoning=MARKUP), token(f"`{MARKUP}`", discarded=MARKUP), ending(), DONE)
    user.ask(MARKUP)
    user.click("Reasoning")
    user.sees("#chats span, .question, .answer h2, .reasoning p, .prose code", [MARKUP] * 5)
    stage.stream({"error": {"message": MARKUP}})
    assert user.ask("and?")["messages"][1] == {"role": "assistant", "content": f"`{MARKUP}`"}
    user.sees(".answer .error", MARKUP)

    stage.say("<b>a</b> <img src=x> [b](javascript:alert(1)) ![c](https://example.com/c.png)")
    user.ask("more")
    user.sees(".prose", "<b>a</b> <img src=x> [b](javascript:alert(1)) c")
    assert user.each(".prose a", "[e.href, e.rel]") == [["https://example.com/c.png", "noopener noreferrer"]]
    user.click("Show guesses")
    user.sees(".turn:first-child .tokens > *", [MARKUP, f"`{MARKUP}`"])
    assert user.run("return document.querySelector('main img, b')") is None


def test_the_view_follows_an_answer_until_the_reader_scrolls_up(user, stage):
    def below():
        return user.each("main", "e.scrollHeight - e.clientHeight - e.scrollTop")[0]

    stream = stage.stream(token("line\n\n" * 60))
    user.begin("hello")
    user.sees(".prose div p", ["line"] * 60)
    eventually(below, lambda pixels: pixels < 2)
    user.run(
        "const [main] = shown('main'); return new Promise((r) => { main.onscroll = () => r(); main.scrollTop = 9 })"
    )
    stream.add(token("line\n\n" * 10), ending(), DONE)
    user.sees(".prose div p", ["line"] * 70)
    assert user.each("main", "e.scrollTop") == [9]
