"""`forecheck show`."""

import dataclasses
import json
import os
import sys

import forecheck
from forecheck import OptionError, PulledModel
from forecheck.cli.flags import JSON, command, flag, model_argument
from forecheck.cli.terminal import escape_controls, print_table, size_text


@command(
    model_argument("name", "A name that `list` shows, the end of one, a folder or a GGUF file."),
    flag("--template", bool, "Print only the chat template."),
    flag("--system", bool, "Print only the stored system prompt."),
    flag("--parameters", bool, "Print only the sampling defaults."),
    JSON,
)
def show(name: str, template: bool, system: bool, parameters: bool, as_json: bool) -> None:
    """Describe a local model, without loading its weights."""
    if template + system + parameters + as_json > 1:
        raise OptionError("Give only one of --template, --system, --parameters and --json.")
    is_path = os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 - Path's may raise.
    with forecheck.offline():
        model = forecheck.pull(name if is_path else forecheck.local_model(name).name, None, update=False)
    info = model.model_info
    system_prompt = "\n\n".join(each["content"] for each in info.opening_messages if each["role"] == "system")
    defaults = [[option, json.dumps(value, ensure_ascii=False)] for option, value in info.sampling_defaults.items()]
    if as_json:
        print(json.dumps(dataclasses.asdict(model)))
    elif template or system:
        text = (info.chat_template or "") if template else system_prompt
        sys.stdout.write(escape_controls(text) + "\n" if sys.stdout.isatty() else text)
    elif parameters:
        print_table(defaults)
    else:
        lines = [[line] for line in system_prompt.splitlines()]
        for heading, rows in {"Model": _overview(model), "Parameters": defaults, "System": lines}.items():
            if rows:
                print(heading)
                print_table(rows, indent="  ")


def _overview(model: PulledModel) -> list[list[str]]:
    info = model.model_info
    abilities = {"chat": info.chat_template, "tools": info.can_call_tools, "thinking": info.can_think}
    abilities["infill"] = info.can_infill
    task = {"generate": "completion", "embed": f"embedding, with {info.dimensions} dimensions"}.get(
        info.task, info.task
    )
    return [
        ["name", model.model],
        ["architecture", info.architecture],
        ["parameters", f"{info.parameters:,}"],
        ["context", f"{model.context:,}"],
        ["weights", f"{model.weights}, {size_text(info.weight_bytes)}"],
        ["memory", f"{size_text(model.memory_bytes)} for {model.memory_context:,} tokens, without a draft"],
        ["can do", ", ".join([task, *(ability for ability, has in abilities.items() if has)])],
    ]
