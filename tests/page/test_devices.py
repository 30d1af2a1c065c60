"""By keyboard alone, and on a phone."""

from selenium.webdriver import Keys

from page.stage import DONE, ending, token
from support.browsers import PHONE, eventually

ORIGINS = ["target", "model", "lookup", "prediction", "grammar"]
WIDE = f"```\n{'code ' * 50}\n```\n\n{'| heading ' * 12}\n{'| - ' * 12}\n\n"


def test_the_keyboard_is_enough(user, stage):
    def use(name, key=Keys.ENTER, backwards=True):
        user.tab_to(name, backwards)
        user.press(key)

    use("Settings")
    use("Most tokens", "20" + Keys.ENTER, backwards=False)
    use("Guide")
    user.sees("dialog", "The figures")
    user.press(Keys.ESCAPE)
    use("Message", "a", backwards=False)
    user.press(Keys.ENTER, Keys.SHIFT)
    use("Message", "b")
    use("Send", backwards=False)
    use("Compare")
    user.sees(".verdict", "Identical text")
    assert (user.texts(".question"), stage.chats[0]["max_tokens"]) == (["a\nb"], 20)
    assert user.each(":focus", "e.id") == ["message"]
    use("Show guesses", " ", backwards=False)
    assert len(user.texts(".tokens")) == 2

    stage.stream(token("Half"))
    use("Retry")
    use("Stop", backwards=False)
    user.sees(".facts", ["Stopped"])
    assert user.each(":focus", "e.id") == ["message"]
    use("Previous version")
    user.press(Keys.ENTER)
    assert (user.texts(".versions span"), user.each(":focus", "e.ariaLabel")) == (["1 of 2"], ["Previous version"])
    use("New chat")
    user.sees(".turn", [])
    use("a b")
    user.sees(".question", ["a\nb"])
    use("Delete a b")
    use("Delete")
    user.sees("#chats li, .turn", [])


def test_touch_is_enough_on_a_phone_in_the_dark(user_with, stage):
    def assert_fits():
        assert user.each("html, main, dialog", "e.scrollWidth - e.clientWidth").count(0) == 2 + len(user.each("dialog"))
        assert user.run("return innerWidth") == PHONE["width"]

    user = user_with(is_phone=True)
    names = [f"an-owner-with-a-long-name/Coder-Instruct-2507-GGUF:{size}" for size in ["Q4_K_M", "Q8_0"]]
    stage.list_models(**dict.fromkeys(names, 100))
    user.open()
    assert user.each("body", "getComputedStyle(e).backgroundColor") == ["rgb(20, 22, 24)"]
    for dialog, way_out in [("Settings", "Done"), ("Guide", "Close")]:
        user.tap(dialog)
        user.find("dialog")
        assert_fits()
        user.tap(way_out)

    user.tap("Message")
    user.press("long" * 10 + Keys.ENTER + "more")
    marked = [token(origin * 40, origin, "wrong" * (origin == "model")) for origin in ORIGINS]
    stream = stage.stream(token(WIDE), *marked)
    user.tap("Send", times=2)
    user.sees(".prose th", ["heading"] * 12)
    assert_fits()
    stream.add(ending(), DONE)
    user.sees(".facts", "seed")
    assert (user.texts(".question"), len(stage.chats)) == (["long" * 10 + "\nmore"], 1)
    assert user.texts("#picker span, .answer h2") == [names[0].split("/")[1], names[0]]
    assert user.each("#picker span, .answer h2", "e.scrollWidth - e.clientWidth") == [0, 0]
    assert min(user.each("button", "e.offsetHeight")) >= 44

    user.tap("Show guesses")
    user.find(".tokens")
    assert_fits()
    lines = user.each(".tokens > *", "getComputedStyle(e).textDecorationLine + getComputedStyle(e).textDecorationStyle")
    assert len(set(lines)) == len(ORIGINS) + 1  # so it reads without colour
    in_view = "e.getBoundingClientRect().top >= 0 && e.getBoundingClientRect().bottom <= innerHeight"
    eventually(lambda: user.each(".speed, .actions", in_view), [True, True])

    stage.stream(token("Half"))
    user.tap("Retry")
    user.tap("Stop")
    user.sees(".facts", ["Stopped"])
    user.fill("Message", "unsent")
    send = user.control("Send")
    user.tap("Chats")
    user.find("nav")
    user.tap_on(send, offset=20)
    user.sees("nav", [])
    user.tap("Previous version")
    user.sees(".versions span", ["1 of 2"])
    assert (user.value("Message"), len(stage.chats)) == ("unsent", 2)
    for name, turns in [("New chat", 0), ("longlong", 1)]:
        user.tap("Chats")
        user.tap(name)
        eventually(lambda: (len(user.each(".turn")), user.each("nav")), (turns, []))
    user.tap("Chats")
    user.tap("Delete long")
    user.find("#deletion")
    user.tap("Delete")
    user.sees(".turn", [])
