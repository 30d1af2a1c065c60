"""Asking, comparing, stopping and failing."""

import json
import re

from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from starlette.responses import HTMLResponse

from page.stage import CHAT, DONE, KEY, MARKUP, MODELS, PREFIX, Stream, ending, refusal, token
from page.user import contents
from support.browsers import eventually, in_one_browser

SHORT = {"Seed": "7", "Most tokens": "40"}
HELLO = {"role": "user", "content": "hello"}


def questions(body):
    return [message["content"] for message in body["messages"] if message["role"] == "user"]


def test_a_conversation_equals_the_librarys(user, engine):
    messages = [{"role": "system", "content": "Be brief."}]
    user.set_settings(SHORT | {"System prompt": "Be brief.", "Temperature": "0.7", "Top-k": "9", "Repetition": "1.2"})
    user.click("Show guesses")
    for question in ["hello", "world"]:
        messages.append({"role": "user", "content": question})
        expected = engine.generate(messages, seed=7, max_tokens=40, temperature=0.7, top_k=9, repetition_penalty=1.2)
        user.ask(question)
        assert user.tokens() == expected.text
        assert user.texts(".facts")[-1].startswith(f"{len(expected.token_ids)} tokens")
        messages.append({"role": "assistant", "content": expected.text})

    user.click("New chat")
    user.sees(".turn", [])
    assert user.ask("again")["messages"] == [messages[0], {"role": "user", "content": "again"}]


@in_one_browser
def test_origins_and_discarded_guesses_are_the_engines(user, stage, engine):
    user.set_settings(SHORT)
    # A fixed length, because what the planner drafts depends on the clock.
    stage.chat_overrides = {"speculation": 3, "ignore_eos": True}
    user.ask("hello")
    assert user.texts(".tokens") == []
    user.click("Show guesses")
    chunks = list(engine.stream([HELLO], seed=7, max_tokens=40, speculation=3, ignore_eos=True))
    shown = user.each(".tokens > *", "e.title")
    first = next(index for index, chunk in enumerate(chunks) if chunk.text)
    marks = [["discarded"] * bool(chunk.discarded) + [chunk.origin] * bool(chunk.text) for chunk in chunks[first:]]
    assert shown == [mark for own in marks for mark in own]
    assert {"target", "model", "discarded"} <= set(shown)
    assert f"model {sum(chunk.origin == 'model' for chunk in chunks)}" in user.texts(".origins li")
    user.click("Discarded")
    assert user.texts(".tokens del") == []


@in_one_browser
def test_a_prediction_and_a_schema_reach_the_engine(user, stage):
    user.set_settings(SHORT)
    user.click("Show guesses")
    user.ask("hello")
    user.set_settings({"Prediction": user.tokens()})
    stage.chat_overrides = {"speculation": 3}
    user.choose("Retry")
    assert user.texts(".tokens [data-origin=prediction]")

    user.set_settings({"Prediction": "", "Most tokens": "", "JSON schema": json.dumps({"const": f"*{MARKUP}*"})})
    user.choose("Retry")
    assert user.texts(".tokens [data-origin=grammar]")
    user.click("Show guesses")
    assert json.loads(user.texts(".prose pre")[0]) == f"*{MARKUP}*"


@in_one_browser
def test_the_comparison_repeats_the_request_without_speculation(user, stage):
    user.set_settings({"Most tokens": "40"})
    stage.chat_overrides = {"ignore_eos": True}
    first = user.ask("hello")
    user.set_settings({"Temperature": "0.1"})
    second = user.choose("Compare")
    assert isinstance(first["seed"], int)
    assert ("speculation" in first, second) == (False, first | {"speculation": "off"})
    assert re.match(r"Identical text. Speculation ran at \d+\.\d\d. the speed", user.texts(".verdict")[0])
    assert user.texts(".answer:last-child .origins li") == ["target 40"]
    assert len(user.ask("world")["messages"]) == 3


@in_one_browser
def test_the_verdict_leaves_out_prefill_and_sees_a_difference(user, stage):
    stage.stream(token("a"), ending(per_second=30, prompt_ms=9000), DONE)
    user.ask("hello")
    stage.stream(token("b"), ending(per_second=12, prompt_ms=1), DONE)
    user.choose("Compare")
    user.sees(".verdict", "The texts differ. Speculation ran at 2.50")
    user.sees(".speed", ["30.0 tokens/s", "12.0 tokens/s"])
    user.sees(".answer h2", [f"Speculation on · {MARKUP}", f"Speculation off · {MARKUP}"])


@in_one_browser
def test_the_guide_explains_each_mark_and_figure_after_the_first_answer(user, stage):
    stage.chat_overrides = {"speculation": 3, "ignore_eos": True, "max_tokens": 20}
    user.ask("hello")
    user.choose("Retry")
    user.click("Guide")
    terms, figures = user.texts("dialog dt"), " ".join(user.texts(".speed, .facts"))
    assert terms[:6] == ["target", "model", "lookup", "prediction", "grammar", "discarded"]
    for figure in ["tokens/s", "guesses kept", "prefill", "cached", "context", "seed"]:
        assert figure in figures
        assert figure in terms


def test_speed_is_live_and_stopping_frees_the_server(user, stage):
    stage.chat_overrides = {"ignore_eos": True}
    for stop in [lambda: user.click("Stop"), lambda: user.press(Keys.ESCAPE)]:
        user.begin("hello")
        user.sees(".speed", "tokens/s")
        assert stage.server.metric("running") == 1
        stop()
        user.sees(".facts", ["Stopped"])
        eventually(lambda: stage.server.metric("running"), 0)
        user.click("New chat")
        user.sees(".turn", [])


def test_a_double_click_does_what_was_meant_once(user, stage):
    stream = stage.stream(token("One"))
    user.fill("Message", "hello")
    user.double_click("Send")
    user.sees(".prose", ["One"])
    stream.add(token(" two"))
    user.sees(".prose", ["One two"])

    user.fill("Message", "unsent")
    user.press(Keys.ENTER)
    user.double_click("Stop")
    user.sees(".facts", ["Stopped"])
    assert (user.value("Message"), len(stage.chats)) == ("unsent", 1)

    stage.say("Again")
    user.double_click("Retry")
    user.sees(".prose", ["Again"])
    assert len(stage.chats) == 2


def test_keys_in_the_settings_neither_send_nor_stop(user, stage):
    user.fill("Message", "hello")
    user.click("Settings")
    user.fill("Temperature", "0.5")
    user.press(Keys.ENTER)
    user.sees("dialog", [])
    assert (user.value("Message"), user.texts(".turn"), user.texts(".count")) == ("hello", [], ["1"])

    stream = stage.stream(token("One"))
    assert user.begin("hello")["temperature"] == 0.5
    user.click("Settings")
    user.click("Clear all")
    user.press(Keys.ESCAPE)
    stream.add(token(" two"), ending(), DONE)
    user.sees(".prose", ["One two"])
    stage.say("Hi")
    assert "temperature" not in user.choose("Retry")


def test_escape_in_the_search_box_does_not_stop_the_answer(user, stage):
    stream = stage.stream(token("One"))
    user.begin("hello")
    user.fill("Search", "hel")
    user.press(Keys.ESCAPE * 2)
    stream.add(token(" two"), ending(), DONE)
    user.sees(".prose", ["One two"])


def test_a_schema_is_sent_as_it_was_typed(user, stage):
    schema = {"properties": {"2": {"const": 2**63 - 1}, "1": {}}}
    user.set_settings({"JSON schema": json.dumps(schema)})
    stage.say("{}")
    assert json.dumps(user.ask("hello")["response_format"]["json_schema"]["schema"]) == json.dumps(schema)


def test_a_wrong_setting_is_pointed_out_and_the_message_stays(user, stage):
    user.click("Settings")
    user.fill("JSON schema", "{")
    user.press(Keys.ESCAPE)
    user.fill("Message", "hello")
    user.click("Send")
    assert "not valid JSON" in user.find("dialog textarea:focus").get_property("validationMessage")
    assert (user.each("#message", "e.value"), stage.chats) == (["hello"], [])


def test_failures_are_shown_and_retrying_leaves_no_copies(user, stage):
    user.set_settings({"Temperature": "1e9"})
    user.ask("hello")
    user.sees(".answer .error", "temperature")
    user.set_settings(SHORT | {"Temperature": ""})

    stage.stream(token("half"), None)
    user.choose("Retry")
    user.sees(".answer .error", ["The connection was lost before the answer ended."])
    stage.reply(HTMLResponse("<html>", 502))
    assert user.ask("hello")["messages"] == [HELLO]
    user.sees(".answer .error", ["The server answered with status 502."])
    user.cut_off_server()
    user.click("Retry")
    user.sees(".answer .error", ["The server cannot be reached."])
    user.sees("#notices", "The server cannot be reached.")
    user.reconnect_server()
    # Of the four attempts, only the one with some text is worth keeping beside the last.
    assert user.texts(".question, .versions span") == ["hello", "2 of 2"]

    assert user.choose("Try again")["messages"] == [HELLO]
    user.sees(".facts", "seed 7")


@in_one_browser
def test_what_a_failure_leaves_on_the_screen_is_sent(user, stage):
    stage.stream(token("Half"), None)
    user.ask("first")
    stage.stream(token("", reasoning="Hmm"), None)
    assert contents(user.ask("continue")) == ["first", "Half", "continue"]
    stage.reply(HTMLResponse("<html>", 413))
    assert contents(user.ask("huge")) == ["first", "Half", "continue\n\nhuge"]
    assert user.each(".left-out", "e.parentNode.querySelector('.question').textContent") == ["huge"]
    stage.say("Rest")
    assert contents(user.ask("go on")) == ["first", "Half", "continue\n\ngo on"]


def test_an_answer_goes_on_while_another_chat_is_open(user, stage):
    stream = stage.stream(token("One"))
    user.begin("first")
    user.click("New chat")
    user.sees(".turn", [])
    stage.say("Other")
    user.ask("second")
    user.sees("#chats li:last-child small", ["Answering…"])
    stream.add(token(" two"), ending(), DONE)
    user.driver.back()
    user.sees(".question, .prose", ["first", "One two"])


def test_a_change_to_a_chat_does_not_undo_a_move_to_another(user, stage):
    stage.stream(token("One"))
    user.begin("first")
    # A browser changes the address first and tells the page later. Here the answer ends in between.
    user.run("history.pushState(null, '', '#')")
    user.click("Stop")
    user.await_saving()
    user.run("dispatchEvent(new Event('hashchange'))")
    user.sees(".turn", [])


def test_stop_works_while_the_list_of_models_hangs(visitor, stage):
    stage.fixed_replies[MODELS] = Stream()
    visitor.driver.get(stage.server.url)
    visitor.fill("Message", "hello")
    visitor.click("Send")
    visitor.click("Stop")
    visitor.sees(".facts", ["Stopped"])
    del stage.fixed_replies[MODELS]
    stage.say("Hi")
    assert visitor.choose("Retry")["model"] == MARKUP


def test_a_model_is_picked_and_can_be_stopped_while_it_loads(visitor, stage):
    stage.list_models(small=100, large=None, **{"a/alone": None, "a/twin": None, "b/twin": None})
    visitor.open()
    [labels] = visitor.each("#model", "[...e.options].map((option) => option.text)")
    assert labels == ["small", "large", "alone", "a/twin", "b/twin"]
    stage.say("Hi")
    assert visitor.ask("first")["model"] == "small"
    visitor.click("New chat")
    Select(visitor.control("Model")).select_by_value("large")
    visitor.reload()
    loading = stage.stream()
    assert visitor.begin("second")["model"] == "large"
    visitor.sees(".facts", "Loading the model")
    visitor.click("Stop")
    eventually(lambda: loading.is_abandoned)
    visitor.click("first")
    eventually(lambda: visitor.value("Model"), "small")


@in_one_browser
def test_the_picker_follows_a_restart(user, stage, engine):
    stage.restart(engine, "second")
    user.set_settings(SHORT)
    user.ask("hello")
    user.sees(".answer h2", ["second"])
    eventually(lambda: user.value("Model"), "second")

    stage.list_models(third=100, fourth=None)
    stage.reply(refusal(404, "model_not_found"))
    user.ask("world")
    user.sees(".answer .error", "The server no longer has second.")
    user.sees("#notices", "New messages go to third.")
    assert user.choose("Retry")["model"] == "third"

    stage.list_models(fifth=100)
    user.run("dispatchEvent(new Event('focus'))")
    eventually(lambda: user.value("Model"), "fifth")

    stage.list_models()
    user.run("dispatchEvent(new Event('focus'))")
    user.sees("#notices", "It has no other model.")
    stage.list_models(sixth=100)
    user.run("dispatchEvent(new Event('focus'))")
    eventually(lambda: user.value("Model"), "sixth")


def test_a_chosen_model_outlasts_a_reload(user, stage):
    user.ask("hello")
    user.sees(".answer h2", [first := user.value("Model")])
    stage.list_models(**{first: 100, "other": 100})
    user.run("dispatchEvent(new Event('focus'))")
    eventually(lambda: user.run("return document.querySelector('#model').length"), 2)
    user.run(
        "const picker = document.querySelector('#model'); picker.selectedIndex = 1;"
        "picker.dispatchEvent(new Event('change'))"
    )
    user.reload()
    eventually(lambda: user.value("Model"), "other")


@in_one_browser
def test_a_full_context_offers_ways_on(visitor, stage, engine):
    context = engine.info.context
    stage.restart(engine, "short")
    stage.chat_overrides = {"ignore_eos": True}
    visitor.open()
    visitor.set_settings({"Most tokens": "2"})
    first, second, third = (letter * (context // 3) for letter in "XYZ")
    for question in [first, second, third]:
        visitor.ask(question)
    visitor.sees(".full p", [f"This chat has grown too long for the model's context of {context:,} tokens."])
    assert questions(visitor.choose("Leave out")) == [second, third]
    assert visitor.texts(".full") == []
    visitor.sees(".turn:last-child .facts", "cut off at the limit on tokens")
    visitor.sees(".turn:last-child .facts", "1 earlier turn left out")

    assert questions(visitor.ask(first)) == [second, third, first]
    assert questions(visitor.choose("Ask in a new chat")) == [first]
    assert (len(visitor.texts("#chats li")), visitor.texts(".question")) == (2, [first])

    visitor.set_settings({"Most tokens": ""})
    visitor.choose("Retry")
    visitor.sees(".full p", "The answer was cut off, because the chat has filled the model's context")

    cut_off = visitor.texts(".facts")
    visitor.ask("Q" * context)
    visitor.sees(".turn:last-child .full p", "This message is too long")
    assert visitor.texts(".full button") == []
    visitor.set_settings({"System prompt": "S" * context})
    visitor.ask("short")
    visitor.sees(".turn:last-child .full p", "The system prompt leaves no room")
    assert (visitor.texts(".facts"), len(visitor.texts(".left-out"))) == (cut_off, 2)


@in_one_browser
def test_making_room_keeps_the_answer_that_was_cut_off(visitor, stage):
    stage.list_models(small=100)
    visitor.open()
    stage.say("One")
    visitor.ask("first")
    stage.stream(token("Cut"), ending(reason="length"), DONE)
    visitor.ask("second")
    stage.reply(HTMLResponse("<html>", 502))
    assert contents(visitor.choose("Leave out")) == ["second"]
    stage.say("Whole")
    assert contents(visitor.choose("Retry")) == ["second"]
    visitor.click("Previous version")
    visitor.sees(".prose", ["One", "Cut"])


@in_one_browser
def test_a_context_that_fills_is_known_for_a_model_that_has_just_loaded(visitor, stage):
    stage.list_models(large=None)
    visitor.open()
    stream = stage.stream(token("Cut"))
    visitor.begin("hello")
    stage.list_models(large=100)
    stream.add(ending(reason="length"), DONE)
    visitor.sees(".full p", "context of 100 tokens")


def test_the_key_is_asked_for_until_it_is_right(visitor, stage):
    stage.is_locked = True
    visitor.driver.get(stage.server.url)
    visitor.click("Cancel")
    visitor.sees("#notices", "API key")
    asked = stage.paths.count(MODELS)
    visitor.run("arguments[0].focus()", visitor.control("Model"))
    eventually(lambda: stage.paths.count(MODELS) > asked)
    visitor.click("Try again")
    visitor.click("Cancel")
    visitor.fill("Message", "hello")
    visitor.press(Keys.ENTER)
    visitor.give_key("wrong")
    visitor.sees("dialog", "The server refused that key.")
    stage.say("*Hi*")
    visitor.give_key(KEY)
    visitor.sees(".prose em", ["Hi"])
    assert visitor.texts(".notice") == []
    visitor.reload()
    assert visitor.value("Model") == MARKUP


@in_one_browser
def test_it_works_under_a_path_prefix(visitor, stage):
    stage.paths.clear()
    visitor.open(f"{PREFIX}/")
    stage.say("*Hi*")
    visitor.ask("hello")
    visitor.sees(".prose em", ["Hi"])
    assert PREFIX + CHAT in stage.paths
    # The blank page before it may still ask for an icon.
    assert {path for path in stage.paths if not path.startswith(PREFIX)} <= {"/favicon.ico"}
