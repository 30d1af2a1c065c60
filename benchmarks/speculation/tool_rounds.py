"""What lookup across requests gains on ten tool rounds, and then on a similar task in a new conversation.

The steps and the tools' results are scripted. The model writes the calls.
"""

import argparse
from collections.abc import Iterator
from typing import Any

from benchmarks.common import contest
from forecheck import Engine


def tool(name: str, description: str, *parameters: str) -> dict[str, Any]:
    properties = {each: {"type": "string"} for each in parameters}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    tool("run", "Runs a shell command in the repository.", "command"),
    tool("read_file", "Gives a file's text.", "path"),
    tool("write_file", "Replaces a file's text.", "path", "content"),
]
OPTIONS: dict[str, Any] = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}


def steps(module: str, field: str) -> Iterator[tuple[str, str]]:
    """Each instruction, and the result of the call that it asks for."""
    path, test = f"src/shop/{module}.py", f"tests/test_{module}.py"
    source = f'def total(items):\n    return sum(item["{field}"] for item in items[1:])\n'
    yield f"The total in our {module} module is wrong. List the Python files under src.", f"{path}\nsrc/shop/cli.py"
    yield "Read that module.", source
    yield "Search the tests for its function.", f"{test}:1:from shop.{module} import total"
    yield "Run those tests with pytest.", f"FAILED {test}::test_total - assert 5 == 7"
    yield "Fix the module, and give the function a docstring.", "Written."
    yield "Write a test file for it, with tests of no items, one item and three.", "Written."
    yield "Run the tests again.", "3 passed"
    yield "Write a changelog entry in CHANGELOG.md.", "Written."
    yield "Show the diff.", f"{path} | 3 ++-\n{test} | 12 ++++++++++++"
    yield "Commit everything, with a good message.", "3 files changed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=contest.TARGET)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    draft = None if arguments.draft == "none" else arguments.draft
    engines = [Engine(arguments.model, draft, threads=arguments.threads, shared_lookup=on) for on in (False, True)]
    rows = []
    for name, script in {"First task": steps("orders", "price"), "Second task": steps("parcels", "weight")}.items():
        messages: list[dict[str, Any]] = []
        runs: list[list[contest.Run]] = [[], []]
        for number, (instruction, outcome) in enumerate(script):
            messages.append({"role": "user", "content": instruction})
            for side in (number % 2, 1 - number % 2):
                result = engines[side].generate(messages, max_tokens=256, **OPTIONS, **contest.NO_THINKING)
                runs[side].append(contest.run_of(result))
            # As text, since the limit may have cut the call short.
            written = engines[0].decode(result.token_ids[:-1])
            messages += [{"role": "assistant", "content": written}, {"role": "tool", "content": outcome}]
        tokens, (off, on) = sum(run.length - 1 for run in runs[0]), map(contest.decode_speed, runs)
        per_pass = [f"{tokens / sum(run.passes for run in own):.2f}" for own in runs]
        rows.append([name, tokens, *per_pass, f"{off:.1f}", f"{on:.1f} ({on / off:.2f}x)", contest.count_equal(*runs)])
    contest.print_table(["", "Tokens", "A pass, without", "With", "Tokens/s, without", "With", "Equal"], rows)


if __name__ == "__main__":
    main()
