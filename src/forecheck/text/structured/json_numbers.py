"""Lexemes for the numbers between a schema's bounds, in each spelling: `1000`, `1000.0`, `1e3` and `1.0E+03`.

llguidance's own numbers have no exponent once there is a bound, so a model that meant `1e-5` would write `1`.

Every allowed prefix must be finished somehow. So an integer's fraction has only zeros: if `4.5e1` were allowed,
a model that meant 4.5 would have to write 45.
"""

import itertools
import math
from decimal import ROUND_CEILING, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from forecheck.text.structured.patterns import clip, numerals

_WHOLE = "(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"
ZERO_FRACTION = r"\.0{1,20}"
_ZEROS = f"(?:{ZERO_FRACTION})?"
_BELOW_ONE = r"0\.0*[1-9][0-9]*"
_ANY_EXPONENT = "(?:[eE][+-]?[0-9]+)?"
_INTEGER_EXPONENT = r"(?:[eE](?:\+?0?[0-9]{1,2}|-00?))?"
_MAX_EXPONENT = 999
_MAX_BOUND = 10**100  # larger bounds are clamped to this
_BOUND_DIGITS = 40


class Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool

    def __neg__(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.is_exclusive)


class Interval(NamedTuple):
    low: Bound | None
    high: Bound | None

    def contains(self, value: Decimal) -> bool:
        point = Bound(value, False)
        return not Interval(self.low, point).is_empty() and not Interval(point, self.high).is_empty()

    def is_empty(self) -> bool:
        low, high = self
        if not low or not high:
            return False
        return low.value > high.value or (low.value == high.value and (low.is_exclusive or high.is_exclusive))


def interval_of(schema: dict[str, object]) -> Interval:
    """The tightest of the schema's bounds. For an integer schema they are whole and inclusive."""

    def lowest(inclusive: str, exclusive: str, sign: int) -> Bound | None:
        given = [Bound(decimal(schema[key]), key == exclusive) for key in (inclusive, exclusive) if key in schema]
        if not given:
            return None
        value, is_exclusive = max(bound if sign > 0 else -bound for bound in given)
        if schema.get("type") == "integer":
            value, is_exclusive = Decimal(math.floor(value) + 1 if is_exclusive else math.ceil(value)), False
        return Bound(Context(_BOUND_DIGITS, ROUND_CEILING).plus(value), is_exclusive)

    high = lowest("maximum", "exclusiveMaximum", -1)
    return Interval(lowest("minimum", "exclusiveMinimum", 1), high and -high)


def decimal(number: object) -> Decimal:
    """The number as the schema wrote it, since 0.1 is not quite a tenth as a float."""
    return Decimal(repr(number))


def range_terminal(interval: Interval, is_integer: bool, is_loose: bool) -> str:
    """A terminal for the numbers in `interval`. Unless `is_loose`, it has no exponents, and integers no `.0`."""
    low, high = interval
    fraction = _FRACTION if not is_integer else _ZEROS * is_loose
    exponent = (_INTEGER_EXPONENT if is_integer else _ANY_EXPONENT) * is_loose
    if not low and not high:
        return f"/-?{_WHOLE}{fraction}{exponent}/"
    # A minus is allowed only where it can lead to more than -0, since a model that meant -5 would be left with that.
    has_negatives = not low or low.value < 0
    ways = [f"/{'-?' * has_negatives}0{_ZEROS * bool(fraction)}{exponent}/"] * interval.contains(Decimal(0))
    for sign, least, most in [("", low, high), ('"-" ', high and -high, low and -low)]:
        least = least if least and least.value > 0 else None
        if most and most.value <= 0:
            continue
        if least or most:
            ways.append(f"{sign}({(_positive_integers if is_integer else _positive_decimals)(least, most, is_loose)})")
        else:
            ways.append(f"{sign}/(?:[1-9][0-9]*{fraction}{f'|{_BELOW_ONE}' * (not is_integer)}){exponent}/")
    return " | ".join(ways)


def _positive_integers(least: Bound | None, most: Bound | None, is_loose: bool) -> str:
    """A regex for the integers between positive bounds. Before an exponent they have three digits at most."""
    low = min(int(least.value), _MAX_BOUND) if least else 1
    high = min(int(most.value), _MAX_BOUND) if most else None
    ways = [_naturals(low, high) + _ZEROS * is_loose]

    def mantissas(power: int) -> tuple[int, int]:
        return -(-low // 10**power), 999 if high is None else min(999, high // 10**power)

    for (first, last), group in itertools.groupby(range(100 if is_loose else 0), mantissas):
        if first <= last:
            powers = list(group)
            ways.append(_naturals(first, last) + _ZEROS + _exponents(powers[0], powers[-1]))
    return f"/{'|'.join(ways)}/"


def _naturals(low: int, high: int | None) -> str:
    shortest, longest = len(str(low)), len(str(high or low))
    if high is None:
        return f"(?:{numerals(((low, 10**shortest - 1),), shortest, 10)}|[1-9][0-9]{{{shortest},}})"
    ends = [(clip(((low, high),), 10 ** (width - 1), 10**width - 1), width) for width in sorted({shortest, longest})]
    middle = [f"[1-9][0-9]{{{shortest},{longest - 2}}}"] * (longest - shortest > 1)
    return f"(?:{'|'.join([numerals(own, width, 10) for own, width in ends] + middle)})"


def _positive_decimals(least: Bound | None, most: Bound | None, is_loose: bool) -> str:
    syntax = f"[1-9][0-9]*{_FRACTION}|{_BELOW_ONE}"
    if is_loose:
        # A model that began with 3 under a maximum of 1 cannot end without an exponent, so its digits must run out.
        short = r"(?:\.[0-9]{1,17})?"
        syntax += f"|[1-9][0-9]{{0,2}}{short}{_exponents(0, _MAX_EXPONENT)}"
        syntax += f"|[1-9]{short}{_exponents(-_MAX_EXPONENT, -1)}"
    limits = [_above(least, is_loose)] if least else []
    limits += ["~" + _above(Bound(most.value, not most.is_exclusive), is_loose)] if most else []
    return " & ".join([f"/{syntax}/", *limits])


def exact_pattern(value: Decimal) -> str:
    if not value:
        return f"0{_ZEROS}(?:{_exponents(0, 0)})?"
    digits, order = _scientific(value)
    plain = f"{value.copy_abs():f}"
    ways = [_zero_padded(plain.rstrip("0") if "." in plain else plain)]
    ways += [_zero_padded(f"{digits[0]}.{digits[1:]}") + exponent] if (exponent := _exponents(order, order)) else []
    return f"{'-' * (value < 0)}(?:{'|'.join(ways)})"


def round_multiples(interval: Interval, step: Decimal, is_integer: bool) -> str:
    """A regex for the multiples of `step` that are one digit and an exponent, or "" if there are none."""
    return "|".join(
        f"{digit}{_exponents(order, order)}"
        for order in range(0 if is_integer else -9, 19)
        for digit in range(-9, 10)
        if digit and interval.contains(value := Decimal(digit).scaleb(order)) and not Fraction(value) % Fraction(step)
    )


def _zero_padded(number: str) -> str:
    whole, _, fraction = number.partition(".")
    return rf"{whole}\.{fraction}0{{0,20}}" if fraction else whole + _ZEROS


def _scientific(value: Decimal) -> tuple[str, int]:
    """The significant digits, and the power of ten of the first."""
    return "".join(map(str, value.as_tuple().digits)).rstrip("0"), value.adjusted()


def _above(bound: Bound, has_exponents: bool) -> str:
    """A terminal for the unsigned numbers above a positive bound: by their power of ten, or else by their digits."""
    digits, order = _scientific(bound.value)
    rest = "[0.]*[1-9].*" if bound.is_exclusive else ".*"
    for digit in map(int, reversed(digits)):
        rest = rf"(?:{f'[{digit + 1}-9].*|' * (digit < 9)}{digit}\.?{rest})"
    higher, same = _magnitudes(order + 1, None, has_exponents), _magnitudes(order, order, has_exponents)
    return f"(/{higher}/ | /{same}/ & /[0.]*{rest}/)"


def _magnitudes(low: int, high: int | None, has_exponents: bool) -> str:
    """A regex for the numbers whose leading digit has a power of ten in this range. `high` is `low` or None."""
    ways = []
    if high is None or high >= 0:
        ways.append(f"[1-9][0-9]{{{max(low, 0)},{'' if high is None else high}}}{_FRACTION}")
    if low < 0:
        ways.append(rf"0\.0{{{0 if high is None else -high - 1},{-low - 1}}}[1-9][0-9]*")
    for shift in range(3 if has_exponents else 0):
        if exponent := _exponents(low - shift, _MAX_EXPONENT if high is None else high - shift):
            ways.append(f"[1-9]{'[0-9]' * shift}{_FRACTION}{exponent}")
    return "|".join(ways)


@lru_cache(1 << 8)
def _exponents(low: int, high: int) -> str:
    """A regex for the exponents from `low` to `high`, or "" if none of them has three digits or fewer."""

    def sized(least: int, most: int) -> str:
        ranges = [(clip(((least, most),), 0, 10**width - 1), width) for width in (1, 2, 3)]
        return "|".join(numerals(own, width, 10) for own, width in ranges if own)

    signed = [(r"\+?", low, high), ("-", -high, -low)]
    ways = [f"{sign}(?:{sizes})" for sign, least, most in signed if (sizes := sized(least, most))]
    return f"[eE](?:{'|'.join(ways)})" if ways else ""
