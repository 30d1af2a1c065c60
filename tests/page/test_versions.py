"""Retry and Edit add a version of a turn, and every version stays."""

from selenium.webdriver import Keys

from page.stage import DONE, MARKUP, ending, token
from page.user import contents
from support.browsers import eventually, in_one_browser

SHOWN = ".question, .versions span, .prose"


@in_one_browser
def test_every_version_stays_and_the_one_on_the_screen_is_sent(user, stage):
    for text in ["One", "Two", "Three", "Four"]:
        stage.say(text)
    user.ask("frist")
    user.choose("Retry")
    user.click("Edit")
    assert user.value("Question") == "frist"
    user.fill("Question", "first")
    assert contents(user.choose("Ask again")) == ["first"]
    user.sees(SHOWN, ["first", "3 of 3", "Three"])

    user.click("Previous version")
    assert contents(user.ask("second")) == ["frist", "Two", "second"]
    user.click("Previous version")
    user.sees(SHOWN, ["frist", "1 of 3", "One"])
    eventually(lambda: [chat["shown"] for chat in user.stored_chats().values()], [0])
    user.reload()
    user.sees(SHOWN, ["frist", "1 of 3", "One"])
    user.click("Next version")
    user.sees(SHOWN, ["frist", "2 of 3", "Two", "second", "Four"])

    assert user.download("Download first").removesuffix("\n").split("\n\n") == [
        *["## You", "frist", f"## {MARKUP}", "Two", "## You", "second", f"## {MARKUP}", "Four"],
        *["# Not shown: turn 1, version 1", "## You", "frist", f"## {MARKUP}", "One"],
        *["# Not shown: turn 1, version 3", "## You", "first", f"## {MARKUP}", "Three"],
    ]
    user.fill("Search", "three")
    user.click("first")
    user.sees(SHOWN, ["first", "3 of 3", "Three"])


@in_one_browser
def test_an_earlier_turn_can_be_retried_while_the_server_is_down(user, stage):
    for question, answer in [("first", "One"), ("second", "Two")]:
        stage.say(answer)
        user.ask(question)
    user.cut_off_server()
    user.find(".turn:first-child [data-action=retry]").click()
    user.sees(".question, .answer .error", ["first", "The server cannot be reached."])
    user.click("Previous version")
    user.sees(SHOWN, ["first", "1 of 2", "One", "second", "Two"])


def test_an_edit_is_kept_until_it_is_sent_to_its_own_chat(user, stage):
    stage.say("One")
    user.ask("first")
    user.click("Edit")
    user.fill("Question", "better")
    user.press(Keys.ESCAPE)
    user.reload()
    user.click("Edit")
    assert user.value("Question") == "better"
    user.click("Discard changes")
    assert user.value("Question") == "first"

    user.fill("Question", "best")
    user.run("location.hash = ''")  # as Back does
    user.sees(".turn", [])
    stage.say("Two")
    user.choose("Ask again")
    user.sees(SHOWN, ["best", "2 of 2", "Two"])
    assert user.run("return localStorage.length") == 0


def test_reading_another_version_does_not_disturb_a_tab_that_is_answering(user, stage):
    stage.say("One")
    user.ask("first")
    stream = stage.stream(token("Two"))
    user.click("Retry")
    eventually(lambda: str(user.stored_chats()), lambda stored: "Two" in stored)
    user.open_tab()
    user.click("Previous version")
    eventually(lambda: [chat["shown"] for chat in user.stored_chats().values()], [0])
    stream.add(token(" more"), ending(), DONE)
    user.sees(f"#chats span, {SHOWN}", ["first", "first", "2 of 2", "Two more"])
