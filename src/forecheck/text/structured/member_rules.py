"""Writes the rules for which members an object has, and in which order.

A rule's parameter has a bit for each member that has been written. More than 64 come in groups, one after another.
"""

from functools import reduce
from typing import Literal, NamedTuple

from forecheck.text.structured.rules import Rules

# Which members keep the schema's order among each other.
Ordered = Literal["none", "required", "all"]

_BITS = 64
# Where their number is limited, the parameter's upper bits count the members that are not required.
MOST_COUNTED_NAMES = 48
MOST_MEMBERS = 60_000
_COUNT = f"[{MOST_COUNTED_NAMES}:{_BITS}]"


class Listing(NamedTuple):
    """An object's members. Unlisted ones may come once the required ones are there.

    A model does not see the schema. If it could begin with names of its own, it might never get to those.
    """

    members: dict[str, str]  # the body of each one's rule, in the schema's order
    required: set[str]
    other: str | None  # the body for an unlisted one
    low: int = 0  # how many there are beside the required
    high: int | None = None

    @property
    def is_counted(self) -> bool:
        return self.low > 0 or self.high is not None


def members_rule(rules: Rules, listing: Listing, separator: str, ordered: Ordered) -> str:
    """Each listed member comes once at most. `separator` is a lexeme."""
    members, required, other, low, high = listing
    if not members:
        return series(other, separator, low, high) if other else '""'
    if len(members) == len(required) and (ordered != "none" or len(members) == 1):
        return f" {separator} ".join(members.values()) + repeated(f"{separator} {other}", low, high) * bool(other)
    names = list(members) if ordered != "none" else sorted(members, key=lambda name: name not in required)
    # In the schema's order, the last member could leave no way to reach the least number.
    ordered = "required" if listing.is_counted and ordered == "all" else ordered
    following = ""
    for start in reversed(range(0, len(names), _BITS)):
        may_end = required.isdisjoint(names[start + _BITS :])
        following = _group(rules, listing, names[start : start + _BITS], separator, ordered, following, may_end)
    return following if required or low else f"{rules.add(following)}?"


def _group(
    rules: Rules, listing: Listing, names: list[str], separator: str, ordered: Ordered, following: str, may_end: bool
) -> str:
    members, required, other, low, high = listing
    one, rest = rules.new_name(), rules.new_name()
    needed, optional = list[str](), list[str]()
    has_needed = "true"  # which says that the required ones so far have come
    for bit, name in enumerate(names):
        is_new = f"is_zeros([{bit}:{len(names)}])" if ordered == "all" else f"bit_clear({bit})"
        waits = ordered == "all" or (ordered == "required" and name in required)
        way = f"{members[name]} {rest}::set_bit({bit}) %if {_all(is_new, has_needed if waits else 'true')}"
        (needed if name in required else optional).append(way)
        if name in required:
            has_needed = f"is_ones([0:{bit + 1}])" if ordered == "none" else f"bit_set({bit})"

    def rule(ways: list[str]) -> str:
        rules.define(f"{(name := rules.new_name())}::_", " | ".join(ways))
        return name

    has_listed = f"bit_clear({len(names) - 1})" if ordered == "all" else f"not(is_ones([0:{len(names)}]))"
    ways, has_room = needed + optional, "true" if following or other else has_listed
    if listing.is_counted:
        optional += [f"{other} {rest}::_ %if {has_needed}"] * bool(other)
        # Never a bare "true": llguidance would inline the rule, and lose the increment.
        has_space = f"lt({_COUNT}, {MOST_MEMBERS if high is None else high})"
        ways = [*needed, f"{rule(optional)}::incr({_COUNT}) %if {has_space}"] if optional else needed
        has_room = f"or(not({has_needed}), {_all(has_room, has_space)})"
    elif following:
        ways.append(f"{following} %if {has_needed}")
    elif other:  # A series of its own, since a rule that ends in itself gets slower with each member.
        after = rule([f"{separator} {(listed := rule(ways))}::_ %if {has_listed}", '""'])
        ways = [f"{listed}::_", f"{rules.add(series(other, separator, 1, None))} {after}::_ %if {has_needed}"]
    has_enough = _all(has_needed, f"ge({_COUNT}, {low})" if low else "true")
    rules.define(f"{one}::_", " | ".join(ways))
    rules.define(f"{rest}::_", f"{separator} {one}::_ %if {has_room}" + f' | "" %if {has_enough}' * may_end)
    return f"{one}::0x0"


def series(item: str, separator: str, low: int, high: int | None) -> str:
    if high == 0:
        return '""'
    more = repeated(f"{separator} {item}", max(low - 1, 0), high and high - 1)
    return f"({item}{more}){'' if low else '?'}"


def repeated(body: str, low: int, high: int | None) -> str:
    return "" if high == 0 else f" ({body}){{{low},{'' if high is None else high}}}"


def _all(*conditions: str) -> str:
    given = [condition for condition in conditions if condition != "true"]
    return reduce(lambda first, second: f"and({first}, {second})", given) if given else "true"
