"""What a checker needs only when it executes alone: division, and the float instructions that are rare."""

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib.wiring import Component, In, Out

from forecheck_core.logic import floats
from forecheck_core.logic.bits import negated_if, wire
from forecheck_core.logic.divider import Divider, is_negative, magnitude
from forecheck_core.logic.floats import Unpacked

# As many steps of long division as take less time than a lane's float unit.
_BITS_PER_CYCLE = 8


class LongOperations(Component):
    """The inputs must stay as they are from when `active` rises until `done`."""

    def __init__(self) -> None:
        operands = {"word": In(32), "a": In(32), "b": In(32)}
        super().__init__({"active": In(1), **operands, "done": Out(1), "quotient": Out(32), "float_result": Out(32)})

    def elaborate(self, platform: None) -> Module:
        m = Module()
        m.submodules.divider = divider = Divider(_BITS_PER_CYCLE)
        word, a, b = self.word, self.a, self.b
        funct3, is_float = word[12:15], word[6]
        converts, inspects = is_float & word[30], is_float & word[29]
        from_integer, is_signed = word[28], ~word[20]
        x, y = Unpacked(a), Unpacked(b)
        (dividend, x_exponent), (divisor, y_exponent) = _widened(m, x), _widened(m, y)

        started = Signal()
        m.d.sync += started.eq(self.active & ~self.done)
        negates, by_zero = is_negative(a, funct3) ^ is_negative(b, funct3), ~is_float & (b == 0)
        m.d.comb += [
            divider.start.eq(self.active & ~started),
            divider.dividend.eq(Mux(is_float, dividend << 32, magnitude(a, funct3))),
            divider.divisor.eq(Mux(is_float, divisor << 1, magnitude(b, funct3))),
            self.done.eq(converts | inspects | by_zero | started & ~divider.busy),
            self.quotient.eq(Mux(by_zero, -1, negated_if(negates, divider.quotient))),
        ]

        sign = Mux(converts, is_signed & a[31], x.sign ^ y.sign)
        exact = Mux(converts, negated_if(sign, a) << 1, Cat(divider.remainder.any(), divider.quotient))
        exact = wire(m, "exact", exact)
        exponent = Mux(converts, 31, x_exponent - y_exponent) + floats.BIAS
        number = floats.normalised(m, exact, exponent, floats.leading_zeros(exact, 31))
        rounded = floats.rounded(sign, floats.denormalised(m, number), funct3)
        converted = Mux(from_integer, rounded, _to_integer(m, x, funct3, is_signed))
        computed = Mux(converts, converted, _quotient_or_special(x, y, rounded))
        inspected = Mux(word[30], _class_of(a), _extreme(a, b, wants_larger=funct3[0]))
        m.d.comb += self.float_result.eq(Mux(inspects, inspected, computed))
        return m


def _widened(m: Module, x: Unpacked) -> tuple[Value, Value]:
    """The significand with its top bit set, and the exponent that goes with it."""
    zeros = wire(m, "zeros", floats.leading_zeros(x.significand, 23))
    return (x.significand << zeros)[:24], x.exponent - zeros


def _quotient_or_special(x: Unpacked, y: Unpacked, quotient: Value) -> Value:
    invalid = x.is_nan | y.is_nan | x.is_infinite & y.is_infinite | x.is_zero & y.is_zero
    size = Mux(x.is_infinite | y.is_zero, floats.INFINITY, Mux(y.is_infinite, 0, quotient[:31]))
    return Mux(invalid, floats.CANONICAL_NAN, Cat(size, quotient[31]))


def _extreme(a: Value, b: Value, wants_larger: Value) -> Value:
    x, y = Unpacked(a), Unpacked(b)
    a_is_lower = Mux(x.sign == y.sign, (a[:31] < b[:31]) ^ x.sign, x.sign)
    takes_a = y.is_nan | ~x.is_nan & (a_is_lower ^ wants_larger)
    return Mux(x.is_nan & y.is_nan, floats.CANONICAL_NAN, Mux(takes_a, a, b))


def _class_of(a: Value) -> Value:
    x = Unpacked(a)
    has_hidden_bit, is_quiet = x.significand[23], a[22]
    sizes = Cat(x.is_zero, ~x.is_zero & ~has_hidden_bit, has_hidden_bit & ~x.is_nan & ~x.is_infinite, x.is_infinite)
    return Cat(Mux(x.sign, sizes[::-1], 0), Mux(x.sign, 0, sizes), x.is_nan & ~is_quiet, x.is_nan & is_quiet)


def _to_integer(m: Module, x: Unpacked, mode: Value, is_signed: Value) -> Value:
    top_exponent = floats.BIAS + 31
    fixed = wire(m, "fixed", floats.sticky_shift(x.significand << 10, (top_exponent - x.exponent)[:8])[:34])
    size = wire(m, "size", fixed[2:] + floats.rounds_away(x.sign, fixed, mode))
    # Read as a magnitude, the limit on this side of zero is also the answer to what lies beyond it.
    is_low = x.sign & ~x.is_nan
    limit = Cat((~is_low).replicate(31), is_low == is_signed)
    return Mux((x.exponent > Const(top_exponent)) | (size > limit), limit, negated_if(x.sign, size[:32]))
