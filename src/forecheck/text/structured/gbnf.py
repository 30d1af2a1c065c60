"""Turns a grammar in llama.cpp's GBNF into llguidance's rules.

llguidance's converter parses it, but its output is not used. That output makes a lexeme of each regular rule, and
lexemes are greedy: after `ws ::= [ \\n]*`, a `"\\n"` would never be seen.
"""

import graphlib
import re
from collections.abc import Iterator

from llguidance import gbnf_to_lark as syntax

from forecheck.errors import OptionError
from forecheck.text.structured.rules import RuleSet, lexeme

MAX_RULES = 1000
_MAX_REPEATS = 100_000
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_SHORT_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def add_rules(rules: RuleSet, grammar: str) -> str:
    """Adds the grammar's rules and returns the root's name. Without recursion it is one lexeme, which is faster."""
    try:
        parsed = syntax.GrammarParser().parse(_ESCAPE.sub(_rewrite_escape, grammar) + "\n")
        if len(parsed) > MAX_RULES:
            raise ValueError(f"it has {len(parsed):,} rules, and the limit is {MAX_RULES:,}")
        uses = {name: set(_references(rule)) for name, rule in parsed.items()}
        if missing := sorted({"root"}.union(*uses.values()) - parsed.keys()):
            raise ValueError(f"it has no rule {missing[0]!r:.40}")
        is_regular = _has_no_cycle(uses)
        names = {name: rules.new_name().upper() if is_regular else rules.new_name() for name in parsed}
        for name, rule in parsed.items():
            rules.define(names[name], _body(rule.alternatives, names))
    except (syntax.GbnfToLarkError, ValueError, IndexError, RecursionError) as cause:
        reason = {IndexError: "it ends too soon", RecursionError: "it is nested too deeply"}.get(type(cause), cause)
        raise OptionError(f"grammar is not valid GBNF: {reason}.", param="grammar") from None
    return names["root"]


def _rewrite_escape(escape: re.Match[str]) -> str:
    """Rewrites an escape for the converter, which garbles long ones and knows fewer short ones than llama.cpp."""
    code = int(escape[1][1:], 16) if len(escape[1]) > 1 else ord(_SHORT_ESCAPES.get(escape[1], escape[1]))
    if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
        raise ValueError(f"{escape[0]} is no character")
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def _references(node: syntax.ASTNode) -> Iterator[str]:
    if isinstance(node, syntax.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def _has_no_cycle(uses: dict[str, set[str]]) -> bool:
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return False
    return True


def _body(node: syntax.ASTNode, names: dict[str, str]) -> str:
    """The rule body for a GBNF node. Each character is its own lexeme, so that none is matched greedily."""
    parts = [_body(child, names) for child in node.children()]
    match node:
        case syntax.LiteralNode():
            text = _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), node.value)
            return "(" + (" ".join(map(lexeme, text)) or '""') + ")"
        case syntax.RegexNode():
            # In a character class, & and ~ would be llguidance's operators.
            return "/(?s:" + re.sub("[&~\n]", lambda found: f"\\x{ord(found[0]):02x}", node.rx) + ")/"
        case syntax.RuleRefNode():
            return names[node.name]
        case syntax.RepetitionNode():
            if max(node.min_times, node.max_times or 0) > _MAX_REPEATS:
                raise ValueError(f"it repeats something more than {_MAX_REPEATS:,} times")
            return '""' if node.max_times == 0 else f"({parts[0]}){{{node.min_times},{node.max_times or ''}}}"
        case syntax.AlternativeNode():
            return "(" + " | ".join(parts) + ")"
    return "(" + (" ".join(parts) or '""') + ")"
