"""The request fields that the chat routes share: the chat template's variables, thinking and tools."""

from typing import Annotated, Any, Literal

from pydantic import Field

from forecheck.server.parsing.body import Json
from forecheck.server.parsing.fields import GenerationRequest, first_given
from forecheck.server.parsing.types import EmptyAsNone, JsonModel, ListOf, NumLogprobs, TokenBudget


class TemplateFields(JsonModel):
    template_options: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    def template_variables(self, thinks: bool | None, effort: str | None) -> Json | None:
        """The chat template's variables. A reasoning `effort` also sets `enable_thinking`."""
        variables: Json = {} if thinks is None else {"enable_thinking": thinks}
        if effort and thinks is not False:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | self.chat_template_kwargs | self.template_options or None


class Thinking(JsonModel):
    """Anthropic's `thinking` field, which LiteLLM and others send on OpenAI's routes too."""

    type: str = "disabled"
    budget_tokens: TokenBudget = None

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"


class Reasoning(JsonModel):
    """The `reasoning` field of OpenAI's Responses API and of OpenRouter."""

    effort: str | None = None
    summary: str | None = None
    enabled: bool | None = None
    max_tokens: TokenBudget = None
    exclude: bool = False


class BaseChatRequest(GenerationRequest, TemplateFields):
    """The fields that `/v1/chat/completions` and `/v1/responses` share."""

    tools: ListOf[Json] = Field(default_factory=list)
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    top_logprobs: NumLogprobs | None = None
    n_probs: NumLogprobs = 0
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Annotated[Reasoning | None, EmptyAsNone] = None
    thinking: Thinking | None = None
    include_reasoning: bool = True
    truncation: Literal["auto", "disabled"] | None = None

    @property
    def shows_thoughts(self) -> bool:
        return self.include_reasoning and not (self.reasoning and self.reasoning.exclude)

    def options(self) -> Json:
        reasoning, thinking = self.reasoning or Reasoning(), self.thinking or Thinking()
        # At OpenRouter, a budget turns thinking on.
        implied = thinking.is_on if self.thinking else True if reasoning.max_tokens else None
        thinks, effort = first_given(reasoning.enabled, implied), self.reasoning_effort or reasoning.effort
        return {
            **super().options(),
            **self.model_dump(include={"continue_final_message", "add_generation_prompt"}),
            "template_options": self.template_variables(thinks, effort),
            "thinking_budget": first_given(self.budget(), reasoning.max_tokens, thinking.budget_tokens),
            **({"truncate": self.truncation == "auto"} if self.truncation else {}),
        }

    def num_logprobs(self, wants_logprobs: bool) -> int | None:
        return self.top_logprobs or self.n_probs or (0 if wants_logprobs else None)

    def tool_options(self, tools: list[Json], choice: object) -> Json:
        if not tools and choice in (None, "none", "auto"):
            return {}
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}


def function_tool(name: object, description: object, parameters: object, is_strict: object) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": is_strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
