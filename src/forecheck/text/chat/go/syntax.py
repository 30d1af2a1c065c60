"""The syntax tree of a Go template, and the errors of parsing and running one."""

from collections.abc import Iterator
from dataclasses import dataclass


class GoTemplateError(Exception):
    """The template is malformed or fails on its data, as it would in Go, or it needs what is not implemented."""


class LimitError(GoTemplateError):
    """The template has used up its steps or its characters."""


@dataclass(frozen=True, slots=True)
class Constant:
    value: str | int | float | bool | None


@dataclass(frozen=True, slots=True)
class Function:
    name: str


@dataclass(frozen=True, slots=True)
class Path:
    """A value followed by any number of field names, such as `.`, `.Role`, `$.Tools` or `(index $list 0).Role`."""

    start: "str | Pipeline"  # ".", a variable's name, or a pipeline in parentheses
    fields: tuple[str, ...]


Operand = Constant | Function | Path


@dataclass(frozen=True, slots=True)
class Pipeline:
    """Commands joined by `|`. As a node, it prints its value unless it sets a variable."""

    commands: tuple[tuple[Operand, ...], ...]
    variables: tuple[str, ...] = ()
    declares: bool = False  # `:=`, as opposed to `=`


@dataclass(frozen=True, slots=True)
class Block:
    keyword: str  # "if", "with" or "range"
    pipeline: Pipeline
    body: "Nodes"
    otherwise: "Nodes"


@dataclass(frozen=True, slots=True)
class Jump:
    keyword: str  # "break" or "continue"


Node = str | Pipeline | Block | Jump  # a string is literal text
Nodes = tuple[Node, ...]


def paths_in(*nodes: Node) -> Iterator[Path]:
    """Every path in the nodes, at any depth."""
    for node in nodes:
        if isinstance(node, Block):
            yield from paths_in(node.pipeline, *node.body, *node.otherwise)
        elif isinstance(node, Pipeline):
            for path in (operand for command in node.commands for operand in command if isinstance(operand, Path)):
                yield path
                yield from paths_in(path.start)
