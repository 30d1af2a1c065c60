"""The page in Chromium, against a real server. Streams that a random model cannot be made to write are scripted."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.models import edited_copy
from support.servers import serving, wait_until

KEY = "sesame"
MARKUP = "<img src=x onerror=alert(1)></p><b>&amp;"
ORIGINS = ["target", "model", "lookup", "prediction", "grammar"]
OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFF_THE_NETWORK)


@pytest.fixture(scope="module")
def server(browser, tiny, sibling, tmp_path_factory):
    # So long a context that an answer which ignores its end token outlasts any test.
    model = edited_copy(tiny, tmp_path_factory.mktemp("long"), max_position_embeddings=200_000)
    with serving("--model", model, "--draft", sibling, "--name", MARKUP, "--threads", 1, api_key=KEY) as server:
        yield server


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture
def tab(browser, url):
    """Fails its test on a script error, a breach of the content policy, or a request to anywhere else."""
    tab, faults = browser.new_page(), []
    tab.on("pageerror", faults.append)
    tab.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    tab.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
    yield tab
    tab.close()
    assert faults == []


@pytest.fixture
def page(tab, url):
    tab.goto(url)
    give_key(tab, KEY)
    expect(tab.locator("#model")).to_have_text(MARKUP)
    settle(tab, {"Seed": "7", "Most tokens": "40"})
    return tab


def give_key(page, key):
    page.get_by_role("dialog").locator("input").fill(key)
    page.keyboard.press("Enter")


def settle(page, settings):
    page.get_by_text("Settings", exact=True).press("Enter")
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    page.get_by_text("Settings", exact=True).press("Enter")


def begin(page, question):
    page.get_by_label("Message").fill(question)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value


def ask(page, question):
    """The request's body and the finished answer. The body is read last, as `change_requests` may rewrite it."""
    request = begin(page, question)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return request.post_data_json, page.locator(".answer").last


def compare(page):
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Compare with speculation off").last.click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return sent.value.post_data_json, page.locator(".verdict").last


def text_of(answer):
    return "".join(answer.locator(".text span").all_text_contents())


def change_requests(page, **fields):
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def token(text, origin="target", discarded="", reasoning=None):
    delta = {"reasoning_content": reasoning} if reasoning else {"content": text}
    return {"choices": [{"delta": delta, "speculation": [{"text": text, "origin": origin, "discarded": discarded}]}]}


def ending(per_second=10.0, prompt_ms=100):
    timings = {"predicted_n": 5, "predicted_per_second": per_second, "prompt_ms": prompt_ms}
    return {"choices": [{"delta": {}, "finish_reason": "stop"}], "timings": timings}


def script(page, *events, done=True):
    """The answer to the next request."""
    body = "".join(f": keep-alive\n\ndata: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n" * done
    page.route("**/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"), times=1)


def test_a_conversation_equals_the_librarys(page, engine):
    messages = [{"role": "system", "content": "Be brief."}]
    settle(page, {"System prompt": "Be brief.", "Temperature": "0.7"})
    for question in ["hello", "world"]:
        messages.append({"role": "user", "content": question})
        expected = engine.generate(messages, seed=7, max_tokens=40, temperature=0.7)
        _, answer = ask(page, question)
        assert text_of(answer) == expected.text
        expect(answer.locator(".facts")).to_contain_text(f"{len(expected.token_ids)} tokens")
        messages.append({"role": "assistant", "content": expected.text})

    page.get_by_role("button", name="New chat").click()
    assert ask(page, "again")[0]["messages"] == [messages[0], {"role": "user", "content": "again"}]
    expect(page.locator(".turn")).to_have_count(1)


def test_origins_and_discarded_guesses_are_the_engines(page, engine):
    # A fixed length, because what the planner drafts depends on the clock.
    change_requests(page, speculation=3, ignore_eos=True)
    body, answer = ask(page, "hello")
    chunks = list(engine.stream(body["messages"], seed=7, max_tokens=40, speculation=3, ignore_eos=True))
    shown = answer.locator(".text > *").evaluate_all("all => all.map(each => each.title)")
    first = next(index for index, chunk in enumerate(chunks) if chunk.text)
    marks = [["discarded"] * bool(chunk.discarded) + [chunk.origin] * bool(chunk.text) for chunk in chunks[first:]]
    assert shown == [mark for own in marks for mark in own]
    assert {"target", "model", "discarded"} <= set(shown)
    expect(answer.get_by_role("listitem").filter(has_text="model")).to_have_text(
        f"model {sum(chunk.origin == 'model' for chunk in chunks)}"
    )

    expect(answer.locator("del").first).to_be_visible()
    page.get_by_label("Show discarded guesses").uncheck()
    expect(answer.locator("del").first).to_be_hidden()


def test_a_prediction_and_a_schema_reach_the_engine(page):
    plain = text_of(ask(page, "hello")[1])
    page.get_by_role("button", name="New chat").click()
    settle(page, {"Prediction": plain})
    change_requests(page, speculation=3)
    expect(ask(page, "hello")[1].locator(".text [data-origin=prediction]").first).to_be_attached()

    settle(page, {"Prediction": "", "Most tokens": "", "JSON schema": json.dumps({"const": MARKUP})})
    _, answer = ask(page, "hello")
    assert json.loads(text_of(answer)) == MARKUP
    expect(answer.locator(".text [data-origin=grammar]").first).to_be_attached()


def test_the_comparison_repeats_the_request_without_speculation(page):
    settle(page, {"Seed": ""})
    change_requests(page, ignore_eos=True)
    first, _ = ask(page, "hello")
    second, verdict = compare(page)
    assert isinstance(first["seed"], int)
    assert (first["speculation"], second) == ("auto", first | {"speculation": "off"})
    expect(verdict).to_have_text(re.compile(r"Identical text. Speculation ran at \d+\.\d\d. the speed"))
    expect(page.locator(".answer").last.get_by_role("listitem")).to_have_text(["target 40"])
    assert len(ask(page, "world")[0]["messages"]) == 3


def test_the_verdict_leaves_out_prefill_and_sees_a_difference(page):
    script(page, token("a"), ending(per_second=30, prompt_ms=9000))
    ask(page, "hello")
    script(page, token("b"), ending(per_second=12, prompt_ms=1))
    expect(compare(page)[1]).to_contain_text("The texts differ. Speculation ran at 2.50")
    expect(page.locator(".speed")).to_have_text(["30.0 tokens/s", "12.0 tokens/s"])


def test_a_models_reasoning_is_shown_apart(browser, server_saying):
    with browser.new_page() as page:
        page.goto(server_saying("<think>Let me see.</think>Four.").url)
        _, answer = ask(page, "Two and two?")
        expect(answer.locator(".reasoning p")).to_have_text("Let me see.")
        assert text_of(answer) == "Four."


def test_markup_stays_text_everywhere(page):
    script(page, token("", discarded="early", reasoning=MARKUP), token(MARKUP, discarded=MARKUP), ending())
    ask(page, MARKUP)
    for place in [".question", ".reasoning p", ".text span", ".text del"]:
        expect(page.locator(place)).to_have_text(MARKUP)
    script(page, {"error": {"message": MARKUP}})
    body, answer = ask(page, "and?")
    expect(answer.get_by_role("alert")).to_have_text(MARKUP)
    assert body["messages"][1] == {"role": "assistant", "content": MARKUP}
    assert page.locator("img[src=x], b").count() == 0


def test_speed_is_live_and_stopping_frees_the_server(page, server):
    change_requests(page, ignore_eos=True, max_tokens=None)
    for stop in [page.get_by_role("button", name="Stop").click, lambda: page.keyboard.press("Escape")]:
        begin(page, "hello")
        expect(page.locator(".speed").last).to_have_text(re.compile(r"\d tokens/s"))
        assert server.metric("running") == 1
        stop()
        expect(page.locator(".facts").last).to_have_text("Stopped")
        wait_until(lambda: server.metric("running") == 0)
        page.get_by_role("button", name="New chat").click()


def test_failures_are_shown_and_leave_the_conversation_usable(page):
    settle(page, {"Temperature": "1e9"})
    expect(ask(page, "hello")[1].get_by_role("alert")).to_contain_text("temperature")
    expect(page.get_by_label("Message")).to_have_value("hello")

    settle(page, {"Temperature": "", "JSON schema": "{"})
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#problem")).to_contain_text("The JSON schema in Settings is not valid JSON")
    settle(page, {"JSON schema": ""})

    script(page, token("half"), done=False)
    expect(ask(page, "hello")[1].get_by_role("alert")).to_contain_text("The connection was lost")
    page.route("**/chat/completions", lambda route: route.fulfill(status=502, body="<html>"), times=1)
    expect(ask(page, "hello")[1].get_by_role("alert")).to_contain_text("status 502")
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    expect(ask(page, "hello")[1].get_by_role("alert")).to_contain_text("cannot be reached")

    body, answer = ask(page, "at last")
    assert body["messages"] == [{"role": "user", "content": "at last"}]
    expect(answer.locator(".facts")).to_contain_text("seed 7")


def test_the_key_is_asked_for_until_it_is_right(tab, url):
    tab.goto(url)
    tab.get_by_role("button", name="Cancel").click()
    expect(tab.locator("#problem")).to_contain_text("API key")
    tab.get_by_label("Message").fill("hello")
    tab.keyboard.press("Enter")
    give_key(tab, "wrong")
    expect(tab.get_by_role("dialog")).to_contain_text("The server refused that key.")
    script(tab, token("Hi"), ending())
    give_key(tab, KEY)
    expect(tab.locator(".text")).to_have_text("Hi")
    tab.reload()
    expect(tab.locator("#model")).to_have_text(MARKUP)


def test_it_works_under_a_path_prefix(tab, url):
    paths = []

    def strip_prefix(route):
        paths.append(route.request.url.removeprefix(url))
        route.fulfill(response=route.fetch(url=route.request.url.replace("/a/prefix", "")))

    tab.route("**", strip_prefix)
    tab.goto(f"{url}/a/prefix/")
    give_key(tab, KEY)
    settle(tab, {"Most tokens": "5"})
    expect(ask(tab, "hello")[1].locator(".facts")).to_contain_text("seed")
    assert {path[:10] for path in paths} == {"/a/prefix/"}


def test_the_keyboard_is_enough(page):
    page.get_by_label("Message").focus()
    for key in ["a", "Shift+Enter", "b", "Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Compare")).to_be_enabled()
    assert page.locator(".question").text_content() == "a\nb"
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".verdict")).to_contain_text("Identical text")
    expect(page.get_by_label("Message")).to_be_focused()


def test_it_reads_without_colour_in_the_dark_and_on_a_phone(page):
    def styles(selector, name):
        return page.locator(selector).evaluate_all(f"all => all.map(each => getComputedStyle(each).{name})")

    page.set_viewport_size({"width": 320, "height": 560})
    script(page, *(token(origin * 80, origin, "wrong" * (origin == "model")) for origin in ORIGINS), ending())
    ask(page, "long" * 40)
    lines = zip(styles(".text > *", "textDecorationLine"), styles(".text > *", "textDecorationStyle"), strict=True)
    assert len(set(lines)) == len(ORIGINS) + 1
    assert page.locator("html, main").evaluate_all("all => all.map(each => each.scrollWidth)") == [320, 320]
    expect(page.get_by_role("button", name="Compare")).to_be_in_viewport()
    expect(page.locator(".speed")).to_be_in_viewport()

    light = styles("body", "backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert styles("body", "backgroundColor") != light
