"""Parses a Go template by recursive descent. Whatever is not implemented is refused here, by name."""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager

from forecheck.text.chat.go.lexer import Token, syntax_error, tokenize, unquote
from forecheck.text.chat.go.syntax import (
    Block,
    Constant,
    Function,
    GoTemplateError,
    Jump,
    Node,
    Nodes,
    Operand,
    Path,
    Pipeline,
)

MAX_SOURCE_CHARACTERS = 1 << 18
MAX_DEPTH = 100  # of blocks and parentheses, which keeps every walk of the tree within Python's stack

_CONSTANTS = {"true": True, "false": False, "nil": None}
_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})")
_FLOAT = re.compile(r"[+-]?[0-9]{0,30}\.[0-9]+")


def parse(source: str, functions: Container[str]) -> Nodes:
    """`functions` has the names that the template may call."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise GoTemplateError(f"it has more than {MAX_SOURCE_CHARACTERS} characters")
    return _Parser(source, functions).template()


class _Parser:
    def __init__(self, source: str, functions: Container[str]) -> None:
        self._source, self._functions = source, functions
        self._tokens, self._index, self._depth = list(tokenize(source)), 0, 0

    def template(self) -> Nodes:
        nodes = self._nodes(in_loop=False)
        if self._peek().kind != "end of template":
            raise self._error(f"{{{{{self._peek(1).text}}}}} belongs to no block")
        return nodes

    def _nodes(self, in_loop: bool) -> Nodes:
        """Reads up to the next `{{else}}` or `{{end}}`, or the end of the template."""
        nodes: list[Node] = []
        while True:
            if self._peek().kind == "text":
                nodes.append(self._take().text)
            elif self._peek().kind == "{{" and self._peek(1).text not in ("else", "end"):
                self._take()
                nodes.append(self._action(in_loop))
            else:
                return tuple(nodes)

    def _action(self, in_loop: bool) -> Node:
        keyword = self._peek().text
        if keyword in ("if", "with", "range"):
            return self._block(in_loop)
        if keyword in ("define", "template", "block"):
            raise self._error(f"{{{{{keyword}}}}} is not supported")
        if keyword in ("break", "continue"):
            if not in_loop:
                raise self._error(f"{{{{{keyword}}}}} is outside {{{{range}}}}")
            self._expect(keyword, "}}")
            return Jump(keyword)
        pipeline = self._pipeline()
        self._expect("}}")
        return pipeline

    def _block(self, in_loop: bool) -> Block:
        keyword = self._take().text
        pipeline = self._pipeline(takes_two_variables=keyword == "range")
        self._expect("}}")
        with self._nested():
            body, otherwise = self._nodes(in_loop or keyword == "range"), Nodes()
            if self._peek(1).text == "else":
                self._expect("{{", "else")
                if keyword != "range" and self._peek().text == keyword:  # `else if` shares the outer block's `end`.
                    return Block(keyword, pipeline, body, (self._block(in_loop),))
                self._expect("}}")
                otherwise = self._nodes(in_loop)
        if self._peek().kind == "end of template":
            raise self._error(f"{{{{{keyword}}}}} has no {{{{end}}}}")
        self._expect("{{", "end", "}}")
        return Block(keyword, pipeline, body, otherwise)

    def _pipeline(self, takes_two_variables: bool = False) -> Pipeline:
        variables, declares = list[str](), False
        if takes_two_variables and self._peek(1).text == ",":
            variables.append(self._variable())
            self._take()
        if variables or self._peek(1).text in (":=", "="):
            variables.append(self._variable())
            declares = self._peek().text == ":="
            self._expect(":=" if declares else "=")
        commands = [self._command()]
        while self._peek().text == "|":
            self._take()
            commands.append(self._command())
        return Pipeline(tuple(commands), tuple(variables), declares)

    def _variable(self) -> str:
        if not re.fullmatch(r"\$\w*", self._peek().text):
            raise self._unexpected("a variable")
        return self._take().text

    def _command(self) -> tuple[Operand, ...]:
        if self._peek().text == "nil":
            raise self._error("nil is not a command")
        operands = [self._operand()]
        while self._peek().kind not in ("}}", "parenthesis") and self._peek().text != "|":
            operands.append(self._operand())
        return tuple(operands)

    def _operand(self) -> Operand:
        kind, text, _ = self._peek()
        if text == "(":
            self._take()
            with self._nested():
                pipeline = self._pipeline()
            if self._peek().kind != "parenthesis":
                raise self._unexpected(")")
            return Path(pipeline, tuple(self._take().text.split(".")[1:]))
        operand: Operand
        if kind == "path":
            variable, *fields = text.rstrip(".").split(".")
            operand = Path(variable or ".", tuple(fields))
        elif kind == "word" and text in self._functions:
            operand = Function(text)
        else:
            operand = Constant(self._constant(kind, text))
        self._take()
        return operand

    def _constant(self, kind: str, text: str) -> str | int | float | bool | None:
        if kind == "string":
            try:
                return unquote(text)
            except ValueError:
                raise self._error(f"the string {text:.40} has an invalid escape") from None
        if kind == "number":
            if not (_INTEGER.fullmatch(text) or _FLOAT.fullmatch(text)):
                raise self._error(f"the number {text:.40} is not supported, only plain decimals are")
            return float(text) if "." in text else int(text)
        if kind != "word":
            raise self._unexpected("a value")
        if text not in _CONSTANTS:
            raise self._error(f"the function {text!r:.40} is not supported")
        return _CONSTANTS[text]

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._error(f"it is nested more than {MAX_DEPTH} levels deep")
        yield
        self._depth -= 1

    def _peek(self, ahead: int = 0) -> Token:
        return self._tokens[min(self._index + ahead, len(self._tokens) - 1)]

    def _take(self) -> Token:
        self._index += 1
        return self._peek(-1)

    def _expect(self, *texts: str) -> None:
        for text in texts:
            if self._peek().text != text:
                raise self._unexpected(text)
            self._take()

    def _unexpected(self, wanted: str) -> GoTemplateError:
        return self._error(f"expected {wanted}, but found {self._peek().text:.40}")

    def _error(self, reason: str) -> GoTemplateError:
        return syntax_error(self._source, self._peek().position, reason)
