"""Go templates. Ollama's `template` package, built with Go 1.26, gives each text in the `LIKE_OLLAMA` tables."""

from datetime import date

import pytest

from forecheck import ModelError, PromptError
from forecheck.text.chat.ollama.go_template import GoTemplate
from support import go_templates

ARGUMENTS = {"z": [1, 2.5, 1e6, 1e21, 1e-7, None], "a": {"y": True, "x": "<é\n"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "héllo"},
    {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "R", "tool_call_id": "c1", "name": "f"},
]
PROPERTIES = {
    "b": {"description": "B", "type": ["integer", "null"], "enum": [1, None], "title": "Dropped"},
    "a": {"type": "object", "properties": {"y": {"type": "array", "items": {"type": "string"}}, "x": {}}},
    "c": {"anyOf": [{"type": "string"}, {"type": "array"}]},
}
PARAMETERS = {"properties": PROPERTIES, "required": ["b"], "type": "object"}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "g"}},
]
# Sets the variables that the cases use. Reading `.Messages` makes Ollama run the template once for all messages.
SETUP = (
    "{{ $call := index (index .Messages 2).ToolCalls 0 }}{{ $arguments := $call.Function.Arguments }}"
    "{{ $properties := (index .Tools 0).Function.Parameters.Properties }}{{ len .Messages | printf `%d:` }}"
)

ACTIONS_LIKE_OLLAMA = [
    ('a \n{{- " b " -}}\t c {{-3}} {{/* }} */}} d {{- /* x */ -}} e', "a b c -3  de"),
    (r'{{ "\t\"\x41\101\u00e9}}" }}{{ `\n"` }}{{ 1.50 }} {{ true }}', '\t"AAé}}\\n"1.5 true'),
    ("{{ $x := 1 }}{{ if true }}{{ $x := 2 }}{{ $x }}{{ end }}{{ $x }}{{ with 3 }}{{ $x = . }}{{ end }}{{ $x }}",
     "213"),
    ('{{ if "" }}a{{ else if 0 }}b{{ else if .Tools }}c{{ else }}d{{ end }}', "c"),
    ("{{ with .Absent }}a{{ else with $s := .System }}{{ . }}{{ $s }}{{ end }}", "SS"),
    ("{{ range $i, $m := .Messages }}{{ if eq $i 1 }}{{ continue }}{{ end }}{{ $i }}{{ $m.Role }}{{ if .ToolCalls }}"
     "{{ break }}{{ end }},{{ end }}", "0system,2assistant"),
    ("{{ range slice .Messages 4 }}a{{ else }}b{{ end }}{{ range .Absent }}c{{ end }}{{ range 3 }}{{ . }}{{ end }}",
     "b012"),
    ('{{ and 1 "" (index .Messages 9) }}|{{ or 0 "x" (len 1) }}|{{ 5 | and 1 }}|{{ not .Absent }}', "|x|5|true"),
    ('{{ eq 3 1 3 }} {{ ne "a" "b" }} {{ lt "Z" "a" }} {{ le 2 2 }} {{ gt 1.5 2.5 }} {{ ge 1 2 }} {{ eq .Absent "" }}',
     "true true true true false false false"),
    ('{{ len "héllo" }} {{ slice "héllo" 1 3 }} {{ index "abc" 1 }} {{ len (slice (slice .Messages 1) 1 3) }}',
     "6 é 98 2"),
    ('{{ print 1 2 "a" 3 nil }}|{{ println "a" 1 }}|{{ .Absent }}', "1 2a3 <nil>|a 1\n|<no value>"),
    ('{{ printf "%s %v %3d|%-3s|%*s|%q %t 5%%" "a" 1.5 7 "b" 2 "" "é\\n" true }}', 'a 1.5   7|b  |  |"é\\n" true 5%'),
    ("{{ $arguments }}", r'{"a":{"x":"\u003cé\n","y":true},"z":[1,2.5,1000000,1e+21,1e-7,null]}'),
    ("{{ range $key, $value := $arguments }}{{ $key }}={{ $value }};{{ end }}",
     "a=map[x:<é\n y:true];z=[1 2.5 1e+06 1e+21 1e-07 <nil>];"),
    ("{{ with index .Messages 3 }}{{ .ToolName }} {{ .ToolCallID }}{{ end }} {{ (index .Messages 2).Thinking }}",
     "f c1 hm"),
    ("{{ json $properties }}",
     '{"a":{"type":"object","properties":{"y":{"type":"array","items":{"type":"string"}},"x":{}}},'
     '"b":{"type":["integer","null"],"description":"B","enum":[1,null]},'
     '"c":{"anyOf":[{"type":"string"},{"type":"array"}]}}'),
    ("{{ slice .Tools 1 }}",
     '[{"type":"function","function":{"name":"g","description":"","parameters":{"type":"","properties":null}}}]'),
    ("{{ range $properties }}{{ .Type }}={{ toTypeScriptType . }};{{ end }}{{ $properties.c.ToTypeScriptType }}",
     "object=Record<string, any>;[integer null]=number | null;=string | any[];string | any[]"),
]  # fmt: skip

ROLES = {"s": "system", "u": "user", "a": "assistant"}
CONVERSATIONS_LIKE_OLLAMA = [
    ("Translate into French: {{ .Prompt }}", "u", "Translate into French: u0"),
    ("<{{ .Prompt }}>", "uau", "<u0>a1<u2>"),
    (go_templates.EXCHANGE, "suau", "[INST] (s0) u1 [/INST] a2<|end|>[INST] u3 [/INST] "),
    (go_templates.EXCHANGE, "uusua", "[INST] u0\n\nu1 [/INST] <|end|>[INST] (s2) u3 [/INST] a4"),
    ("{{ .Prompt }}{{ if .Response }}={{ .Response }}!{{ end }};", "uau", "u0=a1!;u2"),
    (
        "{{ .System }}|{{ range .Messages }}{{ .Content }},{{ end }}",
        "ssusaa",
        "s0\n\ns1\n\ns3|s0\n\ns1,u2,s3,a4\n\na5,",
    ),
]


def conversation(roles):
    return [{"role": ROLES[letter], "content": f"{letter}{index}"} for index, letter in enumerate(roles)]


def render(source):
    return GoTemplate(SETUP + source).render(MESSAGES, TOOLS, {}).removeprefix("4:")


@pytest.mark.parametrize(("source", "expected"), ACTIONS_LIKE_OLLAMA)
def test_actions(source, expected):
    assert render(source) == expected


@pytest.mark.parametrize(("source", "roles", "expected"), CONVERSATIONS_LIKE_OLLAMA)
def test_conversations(source, roles, expected):
    assert GoTemplate(source).render(conversation(roles), [], {}) == expected


def test_a_function_is_printed_as_json_and_the_date_is_todays():
    assert render("{{ (index .Tools 1).Function }}") == render("{{ json (index .Tools 1).Function }}")
    before = date.today()
    assert before <= date.fromisoformat(render("{{ currentDate }}")) <= date.today()


@pytest.mark.parametrize(
    ("tags", "options", "expected"),
    [
        ("", {}, "false false "),
        ("<t>{{ .Thinking }}</t>", {}, "true true medium"),
        ("{{ .Thinking }}", {}, "false false "),
        ("<t>{{ .Thinking }}</t>", {"enable_thinking": False}, "true false "),
        ("", {"reasoning_effort": "none"}, "true false "),
        ("", {"reasoning_effort": "low"}, "true true low"),
        ("", {"reasoning_effort": "max", "enable_thinking": True}, "true true high"),
    ],
)
def test_thinking_is_on_by_default_if_the_template_has_tags_for_it(tags, options, expected):
    source = (
        "{{ range .Messages }}{{ if false }}"
        + tags
        + "{{ end }}{{ end }}{{ .IsThinkSet }} {{ .Think }} {{ .ThinkLevel }}"
    )
    assert GoTemplate(source).render(conversation("u"), [], options) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('\n{{ define "a" }}{{ end }}', r"line 2: {{define}} is not supported"),
        ("{{ urlquery .System }}", "the function 'urlquery' is not supported"),
        ("{{ 0x10 }}", "the number 0x10 is not supported"),
        ("{{ 'a' }}", "cannot read \"'a'"),
        (r'{{ "\q" }}', "invalid escape"),
        ("{{ if .System }}", "{{if}} has no {{end}}"),
        ("{{ end }}", "{{end}} belongs to no block"),
        ("{{ break }}", "outside {{range}}"),
        ("{{ (len .System }}", r"expected \), but found }}"),
        ("{{ .System ", "an action has no }}"),
        ("{{/* a }}", "a comment must end"),
        pytest.param("{{ if 1 }}" * 101, "nested more than 100", id="deep"),
        pytest.param(" " * 2**18, "more than 262144 characters", id="long"),
        ("{{ range 999999999999 }}{{ end }}", "more than 260000 steps"),
        ('{{ $s := "ab" }}{{ range 99 }}{{ $s = print $s $s }}{{ end }}', "more than 260000 steps"),
        ('{{ range 99 }}{{ $s := printf "%999999s" "" }}{{ end }}', "more than 67108864 characters"),
    ],
)
def test_a_template_that_cannot_run_is_refused_by_name(source, message):
    with pytest.raises(ModelError, match=f"{message}.*--chat-template"):
        render(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ index .Messages 4 }}", "the index 4 is out of range"),
        ("{{ slice .System 0 2 }}", "out of range"),
        ('{{ eq 1 "1" }}', "an integer cannot be compared with a string"),
        ("{{ $call.Name }}", "no field .Name, only .ID, .Function"),
        ("{{ range .System }}{{ end }}", "cannot iterate over a string"),
        ("{{ len 1 2 }}", "len does not take 2 arguments"),
        ("{{ $other }}", r"\$other is not defined"),
        ('{{ printf "%.2f" 1.5 }}', "%.2f is not supported"),
        ('{{ printf "%d" "a" }}', "%d does not take a string"),
    ],
)
def test_a_failure_on_the_data_names_its_cause(source, message):
    with pytest.raises(PromptError, match=message):
        render(source)


def test_a_long_conversation_stays_within_the_limits():
    prompt = GoTemplate(go_templates.TAGGED).render(conversation("ua" * 4000 + "u"), [], {})
    assert prompt.count("<|end|>") == 8001
