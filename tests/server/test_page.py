"""The server's side of the page: its Markdown route, and its own files in a browser. The rest is in tests/page."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from selenium.webdriver import Keys

from forecheck.server.routes.chat_page import markdown
from support.browsers import browsing
from support.servers import PATIENCE, serving_engine


def parse(server, text):
    return server.http.post("/markdown", json={"text": text})


def inline(server, text):
    [paragraph] = parse(server, text).json()["blocks"]
    return paragraph["children"]


def test_blocks_come_with_their_first_lines(server):
    item = {"tag": "li", "children": ["a ", {"tag": "em", "children": ["b"]}]}
    assert parse(server, "\n0. a *b*\n\n---\n```c title\nopen <\n").json()["blocks"] == [
        {"tag": "ol", "start": 0, "line": 1, "children": [item]},
        {"tag": "hr", "line": 3, "children": []},
        {"tag": "pre", "language": "c", "line": 4, "children": ["open <"]},
    ]


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script>",
        "[a](JavaScript:alert(1))",
        "<javascript:alert(1)>",
        "![a](data:image/png;base64,AAAA)",
        "[a](file:///notes)",
        "[a](//example.com)",
        "[a](/metrics)",
        "[1]: https://example.com",
    ],
)
def test_html_and_other_links_stay_text(server, text):
    assert inline(server, text) == [text]


@pytest.mark.parametrize("address", ["http://example.com", "HTTPS://example.com/a.png", "mailto:a@example.com"])
def test_a_link_or_an_image_becomes_a_link(server, address):
    link = {"tag": "a", "href": address, "children": ["a"]}
    assert inline(server, f"[a]({address})![a]({address})") == [link, link]


@pytest.mark.parametrize(
    "text",
    [
        None,
        "a" * (markdown.MAX_CHARACTERS + 1),
        "> " * 100 + "deep",
        "- " * 100 + "deep",
        "*" * 5000 + "deep" + "*" * 5000,
        ("|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200 + "\n") * 50,
    ],
    ids=["no text", "long", "quotes", "lists", "emphasis", "cells"],
)
def test_text_beyond_a_limit_is_refused_and_never_cut(server, text):
    reply = parse(server, text)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "text")


def test_text_at_the_limits_is_parsed(server):
    assert inline(server, "😀" * markdown.MAX_CHARACTERS) == ["😀" * markdown.MAX_CHARACTERS]
    assert "deep" in parse(server, "> " * (markdown.MAX_DEPTH - 1) + "deep").text


def test_parsing_needs_the_key_and_leaves_the_server_free(engine, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()

    def slow_tree(tokens):
        has_begun.set()
        return [may_end.wait(PATIENCE)]

    monkeypatch.setattr(markdown, "_tree", slow_tree)
    with serving_engine(engine, api_key="sesame") as server, ThreadPoolExecutor() as pool:
        parsing = pool.submit(parse, server, "a")
        assert has_begun.wait(PATIENCE)
        assert server.http.post("/markdown", json={"text": "a"}, headers={"Authorization": "no"}).status_code == 401
        may_end.set()
        assert parsing.result().json() == {"blocks": [True]}


def test_a_models_reasoning_is_shown_apart(server_saying, tmp_path):
    with browsing("chromium", tmp_path) as browser:
        browser.driver.get(server_saying("<think>Let me see.</think>**Four.**").url)
        browser.fill("Message", "Two and two?")
        browser.press(Keys.ENTER)
        browser.sees(".prose", ["Four."])
        assert browser.texts(".reasoning p") == []
        browser.click("Reasoning")
        browser.sees(".reasoning p", ["Let me see."])
