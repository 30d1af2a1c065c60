"""Tools that Anthropic or OpenAI defines are served or refused by name, and their results stay in the history."""

import json

import anthropic
import openai
import pytest

from support.apis import HELLO
from support.scripts import ToyModel, ids_of

FUNCTION = {"name": "f", "input_schema": {"type": "object", "properties": {}}}
COMPUTER = {"type": "computer_20251124", "name": "computer", "display_width_px": 9, "display_height_px": 9}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "/a"}),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "view", "path": "/a", "view_range": [1, 9]},
        ),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "/memories/a", "new_path": "/memories/b"}),
    ],
)
def test_a_tool_that_anthropic_defines_and_the_client_runs(server_saying, kind, name, arguments):
    server = server_saying(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")
    fields = {"model": "any", "messages": HELLO, "max_tokens": 200, "tools": [{"type": kind, "name": name}, SEARCH]}
    whole = server.anthropic.messages.create(**fields, tool_choice={"type": "tool", "name": name})
    with server.anthropic.messages.stream(**fields) as stream:
        for message in (whole, stream.get_final_message()):
            assert [(call.name, call.input) for call in message.content] == [(name, arguments)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_required_tool_that_cannot_be_offered_is_refused_by_name(server, stream):
    for tools, choice in [
        ([FUNCTION, SEARCH], {"type": "tool", "name": "web_search"}),
        ([FUNCTION, COMPUTER], {"type": "tool", "name": "computer"}),
        ([SEARCH], {"type": "any"}),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=tools[-1]["type"]):
            server.anthropic.messages.create(
                model="any", messages=HELLO, max_tokens=9, tools=tools, tool_choice=choice, stream=stream
            )
    function = {"type": "function", "name": "f"}
    for kind in ("web_search", "mcp", "apply_patch"):
        tool = {"type": kind}
        listed = {"type": "allowed_tools", "mode": "required", "tools": [tool]}
        for tools, choice in [([tool], "required"), ([function, tool], tool), ([function, tool], listed)]:
            with pytest.raises(openai.BadRequestError, match=f"the tool {kind}"):
                server.client.responses.create(model="any", input="a", tools=tools, tool_choice=choice, stream=stream)


@pytest.fixture
def prompt_for(toy_server):
    """The text that the model reads for a request."""
    read = []
    server = toy_server(ToyModel(lambda history: read.append(history) or {ids_of("a")[0]: 1.0}))

    def prompt(path, **fields):
        reply = server.http.post(path, json={"max_tokens": 1, **fields})
        assert reply.status_code == 200, reply.text
        return server.engine.decode(read[-1])

    return prompt


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


def test_anthropics_hosted_results_stay_in_the_history(prompt_for):
    def used(kind, name, result, content):
        return [
            {"type": kind, "id": name, "name": name, "input": {"query": f"about {name}"}},
            {"type": result, "tool_use_id": name, "content": content},
        ]

    found = {"type": "web_search_result", "title": "Tides", "url": "https://a.example", "encrypted_content": "SECRET"}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "SECRET"}}
    blocks = [
        *used("server_tool_use", "web_search", "web_search_tool_result", [found]),
        *used("server_tool_use", "web_fetch", "web_fetch_tool_result", {"type": "web_fetch_result", "content": pdf}),
        *used("server_tool_use", "code", "code_execution_tool_result", {"stdout": "1729", "return_code": 0}),
        *used("mcp_tool_use", "stock", "mcp_tool_result", [{"type": "text", "text": "Sold out"}]),
        {"type": "text", "text": "Done."},
    ]
    for tools in ([SEARCH], [SEARCH, FUNCTION]):
        text = prompt_for(
            "/v1/messages", messages=[*HELLO, {"role": "assistant", "content": blocks}, *HELLO], tools=tools
        )
        assert in_order(text, "about web_search", "Tides", "cannot read", "1729", "about stock", "Sold out", "Done.")
        assert "SECRET" not in text


def test_openais_hosted_results_stay_in_the_history(prompt_for):
    items = [
        {"type": "web_search_call", "id": "1", "status": "completed", "action": {"type": "search", "query": "tides"}},
        {"type": "file_search_call", "id": "2", "queries": ["moon"], "results": [{"text": "Twice a day"}]},
        {"type": "code_interpreter_call", "id": "3", "code": "12**3+1", "outputs": [{"type": "logs", "logs": "1729"}]},
        {"type": "image_generation_call", "id": "4", "result": "SECRET"},
        {"type": "mcp_list_tools", "id": "5", "tools": []},
        {"type": "mcp_call", "id": "6", "name": "stock", "arguments": '{"a": "pens"}', "output": "Sold out"},
        {"type": "shell_call", "call_id": "7", "action": {"commands": ["whoami"]}},
        {"type": "shell_call_output", "call_id": "7", "output": [{"stdout": "ada"}]},
    ]
    text = prompt_for("/v1/responses", input=[*HELLO, *items, *HELLO])
    assert in_order(text, "tides", "moon", "Twice a day", "12**3+1", "1729", "pens", "Sold out", "whoami", "ada")
    assert "SECRET" not in text
