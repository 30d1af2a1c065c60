"""Small Go templates, each in the manner of one family in Ollama's library."""

_LAST = "{{ $last := eq (len (slice $.Messages $i)) 1 }}"
_CALL = '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'


def chat(calls, thinking="", prompt_end=""):
    """A template that shows an answer's text or else its calls, and leaves a last answer open."""
    return (
        "{{ if or .System .Tools }}<|turn|>system\n{{ .System }}"
        "{{ range .Tools }}\n{{ .Function }}{{ end }}<|end|>{{ end }}"
        "{{ range $i, $_ := .Messages }}" + _LAST + '{{ if eq .Role "assistant" }}<|turn|>assistant\n' + thinking
        + "{{ if .Content }}{{ .Content }}{{ else if .ToolCalls }}" + calls + "{{ end }}"
        "{{ if not $last }}<|end|>{{ end }}"
        '{{ else if eq .Role "tool" }}<|turn|>{{ .ToolName }}\n{{ .Content }}<|end|>'
        '{{ else if eq .Role "user" }}<|turn|>user\n{{ .Content }}<|end|>{{ end }}'
        '{{ if and $last (ne .Role "assistant") }}<|turn|>assistant\n' + prompt_end + "{{ end }}{{ end }}"
    )  # fmt: skip


# Qwen2.5, Devstral and Granite 3. None of them separates two calls as its model does.
TAGGED = chat("<tool_call>\n{{ range .ToolCalls }}" + _CALL + "\n{{ end }}</tool_call>")
LISTED = chat("[TOOL_CALLS][{{ range .ToolCalls }}" + _CALL + "{{ end }}]")
BARE = chat("<|tool_call|>{{ range .ToolCalls }}" + _CALL + "{{ end }}")
# Phi-4-mini, which leaves out a call's last brace.
UNCLOSED = chat("<|tool_call|>[{{ range .ToolCalls }}" + _CALL[:-1] + "{{ end }}]<|/tool_call|>")
# DeepSeek-R1, which has no tools.
THINKING = (
    "{{ .System }}{{ range $i, $_ := .Messages }}" + _LAST + '{{ if eq .Role "user" }}<|turn|>{{ .Content }}<|turn|>'
    "{{ if and $last $.IsThinkSet (not $.Think) }}<think></think>{{ end }}"
    '{{ else if eq .Role "assistant" }}{{ if and $last .Thinking }}<think>{{ .Thinking }}</think>{{ end }}'
    "{{ .Content }}{{ if not $last }}<|end|>{{ end }}{{ end }}{{ end }}"
)
# gpt-oss. The tiny models' `<|end|>` ends a turn, so `<|stop|>` stands for Harmony's.
HARMONY = (
    "{{ .Tools }}{{ $open := false }}{{ range $i, $m := .Messages }}" + _LAST + '{{ if eq .Role "assistant" }}'
    "{{ with .Thinking }}<|turn|>assistant<|channel|>analysis<|message|>{{ . }}<|stop|>{{ end }}"
    "{{ with .Content }}<|turn|>assistant<|channel|>final<|message|>{{ . }}"
    "{{ if $last }}{{ $open = true }}{{ else }}<|stop|>{{ end }}{{ end }}"
    "{{ range .ToolCalls }}<|turn|>assistant<|channel|>commentary to=functions.{{ .Function.Name }} "
    "<|constrain|>json<|message|>{{ .Function.Arguments }}<|end|>{{ end }}"
    "{{ else }}<|turn|>{{ .Role }}<|message|>{{ .Content }}<|stop|>{{ end }}{{ end }}"
    "{{ if not $open }}<|turn|>assistant{{ end }}"
)
# Code Llama, which is written for one exchange.
EXCHANGE = "[INST] {{ if .System }}({{ .System }}) {{ end }}{{ .Prompt }} [/INST] {{ .Response }}<|end|>"
