"""Writes the rules for which members an object has, and in which order.

A rule's parameter has a bit for each member written so far. More than 64 members are split into successive groups.
"""

from functools import reduce
from typing import Literal, NamedTuple

from forecheck.text.structured.rules import RuleSet, repeated, series

# Which members keep the schema's order among each other.
Ordered = Literal["none", "required", "all"]

_BITS = 64
# Under min- or maxProperties, the parameter's upper bits count the members that are not required.
MAX_COUNTED_NAMES = 48
MAX_MEMBERS = 60_000
_COUNT = f"[{MAX_COUNTED_NAMES}:{_BITS}]"


class MemberSpec(NamedTuple):
    """An object's members. Those that the schema does not list may come only after the required ones.

    A model does not see the schema. If it could begin with names of its own, it might never get to the required ones.
    """

    members: dict[str, str]  # the body of each member's rule, by name, in the schema's order
    required: set[str]
    other: str | None  # the rule body for an unlisted member, if any may come
    low: int = 0  # the least number of members beside the required ones; `high` is the most
    high: int | None = None

    @property
    def is_counted(self) -> bool:
        return self.low > 0 or self.high is not None


def members_rule(rules: RuleSet, spec: MemberSpec, separator: str, ordered: Ordered) -> str:
    """The rule body for an object's members, each listed one at most once. `separator` is a lexeme."""
    members, required, other, low, high = spec
    if not members:
        return series(other, separator, low, high) if other else '""'
    if len(members) == len(required) and (ordered != "none" or len(members) == 1):
        return f" {separator} ".join(members.values()) + repeated(f"{separator} {other}", low, high) * bool(other)
    names = list(members) if ordered != "none" else sorted(members, key=lambda name: name not in required)
    # In the schema's order, writing the last member could leave no way to reach minProperties.
    ordered = "required" if spec.is_counted and ordered == "all" else ordered
    following = ""
    for start in reversed(range(0, len(names), _BITS)):
        may_end = required.isdisjoint(names[start + _BITS :])
        following = _group(rules, spec, names[start : start + _BITS], separator, ordered, following, may_end)
    return following if required or low else f"{rules.add(following)}?"


def _group(
    rules: RuleSet, spec: MemberSpec, names: list[str], separator: str, ordered: Ordered, following: str, may_end: bool
) -> str:
    members, required, other, low, high = spec
    one, rest = rules.new_name(), rules.new_name()
    needed, optional = list[str](), list[str]()
    has_needed = "true"  # the condition that the required members so far have been written
    for bit, name in enumerate(names):
        is_new = f"is_zeros([{bit}:{len(names)}])" if ordered == "all" else f"bit_clear({bit})"
        waits = ordered == "all" or (ordered == "required" and name in required)
        way = f"{members[name]} {rest}::set_bit({bit}) %if {_and(is_new, has_needed if waits else 'true')}"
        (needed if name in required else optional).append(way)
        if name in required:
            has_needed = f"is_ones([0:{bit + 1}])" if ordered == "none" else f"bit_set({bit})"

    def rule(ways: list[str]) -> str:
        rules.define(f"{(name := rules.new_name())}::_", " | ".join(ways))
        return name

    has_listed = f"bit_clear({len(names) - 1})" if ordered == "all" else f"not(is_ones([0:{len(names)}]))"
    ways, has_room = needed + optional, "true" if following or other else has_listed
    if spec.is_counted:
        optional += [f"{other} {rest}::_ %if {has_needed}"] * bool(other)
        # Never a bare "true": llguidance would inline the rule, and lose the increment.
        has_space = f"lt({_COUNT}, {MAX_MEMBERS if high is None else high})"
        ways = [*needed, f"{rule(optional)}::incr({_COUNT}) %if {has_space}"] if optional else needed
        has_room = f"or(not({has_needed}), {_and(has_room, has_space)})"
    elif following:
        ways.append(f"{following} %if {has_needed}")
    elif other:  # Unlisted members get a series of their own, since right recursion slows with each member.
        after = rule([f"{separator} {(listed := rule(ways))}::_ %if {has_listed}", '""'])
        ways = [f"{listed}::_", f"{rules.add(series(other, separator, 1, None))} {after}::_ %if {has_needed}"]
    has_enough = _and(has_needed, f"ge({_COUNT}, {low})" if low else "true")
    rules.define(f"{one}::_", " | ".join(ways))
    rules.define(f"{rest}::_", f"{separator} {one}::_ %if {has_room}" + f' | "" %if {has_enough}' * may_end)
    return f"{one}::0x0"


def _and(*conditions: str) -> str:
    given = [condition for condition in conditions if condition != "true"]
    return reduce(lambda first, second: f"and({first}, {second})", given) if given else "true"
