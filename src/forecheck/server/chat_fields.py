"""The request fields of the routes for conversations: the template's variables, thinking and tools."""

from typing import Annotated, Any

from pydantic import Field

from forecheck.server.body import Json
from forecheck.server.fields import Budget, Fields, Many, Shape, TopCount, UnlessEmpty, first_given


class TemplateFields(Shape):
    template_options: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    def variables(self, thinks: bool | None, effort: str | None) -> Json | None:
        """For the template, which reads those that it knows. An effort also says whether to think."""
        switch: Json = {} if thinks is None else {"enable_thinking": thinks}
        if effort and thinks is not False:
            switch = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return switch | self.chat_template_kwargs | self.template_options or None


class Thinking(Shape):
    """Anthropic's, which LiteLLM and others send on OpenAI's routes too."""

    type: str = "disabled"
    budget_tokens: Budget = None

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"


class Reasoning(Shape):
    """With the fields of OpenAI's Responses API and of OpenRouter."""

    effort: str | None = None
    summary: str | None = None
    enabled: bool | None = None
    max_tokens: Budget = None
    exclude: bool = False


class ChatFields(Fields, TemplateFields):
    """What OpenAI's two routes for conversations share."""

    tools: Many[Json] = Field(default_factory=list)
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    top_logprobs: TopCount | None = None
    n_probs: TopCount = 0
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Annotated[Reasoning | None, UnlessEmpty] = None
    thinking: Thinking | None = None
    include_reasoning: bool = True

    @property
    def shows_thoughts(self) -> bool:
        return self.include_reasoning and not (self.reasoning and self.reasoning.exclude)

    def options(self) -> Json:
        reasoning, thinking = self.reasoning or Reasoning(), self.thinking or Thinking()
        # At OpenRouter, a budget turns thinking on.
        implied = thinking.is_on if self.thinking else True if reasoning.max_tokens else None
        variables = self.variables(first_given(reasoning.enabled, implied), self.reasoning_effort or reasoning.effort)
        return {
            **super().options(),
            **self.model_dump(include={"continue_final_message", "add_generation_prompt"}),
            "template_options": variables,
            "thinking_budget": first_given(self.budget(), reasoning.max_tokens, thinking.budget_tokens),
        }

    def top_count(self, wants_logprobs: bool) -> int | None:
        return self.top_logprobs or self.n_probs or (0 if wants_logprobs else None)

    def tool_options(self, tools: list[Json], choice: object) -> Json:
        if not tools and choice in (None, "none", "auto"):
            return {}
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}


def function_tool(name: object, description: object, parameters: object, is_strict: object) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": is_strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
