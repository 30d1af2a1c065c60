"""Runs a parsed Go template, within limits on its work and on the text that it builds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import GeneratorType
from typing import Any

from forecheck.text.chat.go.functions import SHORT_CIRCUITS
from forecheck.text.chat.go.syntax import (
    Block,
    Constant,
    Function,
    GoTemplateError,
    Jump,
    LimitError,
    Nodes,
    Operand,
    Pipeline,
)
from forecheck.text.chat.go.values import Map, Slice, Struct, to_text, type_name

MAX_CHARACTERS = 1 << 26  # of the output and of every string that a function returns, added up
_CHARACTERS_PER_STEP = 256  # A function may read the whole of a string, so passing a long one counts as more steps.


class Interpreter:
    """The limits hold for all calls of `run` together. A step is a value, a piece of text or a turn of a loop."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], max_steps: int) -> None:
        self._functions, self._max_steps = functions, max_steps
        self._steps = self._characters = 0
        self._scopes: list[dict[str, Any]] = []
        self._output: list[str] = []

    def run(self, nodes: Nodes, data: Any) -> str:
        self._scopes, self._output = [{"$": data}], []
        self._run_nodes(nodes, data)
        return "".join(self._output)

    def _run_nodes(self, nodes: Nodes, dot: Any) -> Jump | None:
        """Returns the `break` or `continue` that cut the nodes short, if one did."""
        for node in nodes:
            if isinstance(node, str):
                self._output.append(self._counted(node))
            elif isinstance(node, Pipeline):
                value = self._pipeline(node, dot)
                if not node.variables:
                    self._output.append(self._counted("<no value>" if value is None else to_text(value)))
            elif jump := self._block(node, dot) if isinstance(node, Block) else node:
                return jump
        return None

    def _block(self, block: Block, dot: Any) -> Jump | None:
        self._scopes.append({})
        value, jump = self._pipeline(block.pipeline, dot), None
        if block.keyword == "range":
            if not self._loop(block, value):
                jump = self._run_nodes(block.otherwise, dot)
        elif value:
            jump = self._run_nodes(block.body, value if block.keyword == "with" else dot)
        else:
            jump = self._run_nodes(block.otherwise, dot)
        self._scopes.pop()
        return jump

    def _loop(self, block: Block, collection: Any) -> bool:
        """Returns whether the collection had any element."""
        variables, has_run = block.pipeline.variables, False
        for key, element in _entries(collection, len(variables)):
            self._spend(1)
            has_run = True
            for name, value in zip(reversed(variables), (element, key), strict=False):
                self._scope_of(name)[name] = value
            self._scopes.append({})
            jump = self._run_nodes(block.body, element)
            self._scopes.pop()
            if jump and jump.keyword == "break":
                break
        return has_run

    def _pipeline(self, pipeline: Pipeline, dot: Any) -> Any:
        piped: list[Any] = []  # the value of the previous command, which is the last argument of the next
        for first, *arguments in pipeline.commands:
            if isinstance(first, Function):
                piped = [self._call(first.name, arguments, piped, dot)]
            elif arguments or piped:
                raise GoTemplateError("only a function can take arguments")
            else:
                piped = [self._operand(first, dot)]
        for name in pipeline.variables:
            (self._scopes[-1] if pipeline.declares else self._scope_of(name))[name] = piped[0]
        return piped[0]

    def _operand(self, operand: Operand, dot: Any) -> Any:
        self._spend(1)
        if isinstance(operand, Constant):
            return operand.value
        if isinstance(operand, Function):
            return self._call(operand.name, (), (), dot)
        if isinstance(start := operand.start, Pipeline):
            value = self._pipeline(start, dot)
        else:
            value = dot if start == "." else self._scope_of(start)[start]
        for field in operand.fields:
            if not isinstance(value, Map | Struct):
                raise GoTemplateError(f"{type_name(value)} has no field .{field}")
            value = value.get(field)
        return value

    def _call(self, name: str, operands: Sequence[Operand], piped: Sequence[Any], dot: Any) -> Any:
        if name in SHORT_CIRCUITS and (operands or piped):
            for operand in operands:
                if bool(value := self._operand(operand, dot)) == (name == "or"):
                    return value
            return piped[0] if piped else value
        arguments = [*(self._operand(operand, dot) for operand in operands), *piped]
        self._spend(1 + sum(len(each) for each in arguments if isinstance(each, str)) // _CHARACTERS_PER_STEP)
        try:
            result = self._functions[name](*arguments)
        except (TypeError, KeyError):
            raise GoTemplateError(f"{name} does not take {len(arguments)} arguments") from None
        if isinstance(result, GeneratorType):
            return "".join(map(self._counted, result))
        return self._counted(result) if isinstance(result, str) else result

    def _scope_of(self, variable: str) -> dict[str, Any]:
        for scope in self._scopes[::-1]:
            if variable in scope:
                return scope
        raise GoTemplateError(f"the variable {variable} is not defined")

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._max_steps:
            raise LimitError(f"it takes more than {self._max_steps} steps")

    def _counted(self, text: str) -> str:
        self._spend(1)
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise LimitError(f"it builds more than {MAX_CHARACTERS} characters of text")
        return text


def _entries(collection: Any, num_variables: int) -> Iterable[tuple[Any, Any]]:
    if isinstance(collection, Map):
        return collection.entries.items()
    if isinstance(collection, Slice) or collection is None:
        return enumerate(collection or ())
    if type(collection) is int and num_variables < 2:
        return enumerate(range(collection))
    raise GoTemplateError(f"range cannot iterate over {type_name(collection)}")
