"""Multiplies, divides and does float arithmetic, all through one result port."""

from amaranth import Const, Module, Mux, Signal, Value
from amaranth.lib.wiring import Component, In, Out

from forecheck_core.logic.bits import Stages, delayed, negated_if, one_hot
from forecheck_core.logic.core.layout import Issued, Result, Tag
from forecheck_core.logic.design import Omission, Omissions
from forecheck_core.logic.divider import Divider, is_negative, magnitude
from forecheck_core.logic.float_unit import FloatUnit
from forecheck_core.logic.isa import Kind
from forecheck_core.logic.multiplier import chosen_half, product, signed_factors

# Each counts a cycle to gather the operands, and one to reach the result port.
MULTIPLY_LATENCY = 3
FLOAT_LATENCY = FloatUnit.CUTS + 2


class ArithmeticUnit(Component):
    def __init__(self, omissions: Omissions) -> None:
        self._omissions = omissions
        super().__init__({"issued": In(Issued), "result": Out(Result), "division_ends": Out(1), "quotient": Out(32)})

    def elaborate(self, platform: None) -> Module:
        m = Module()
        issued, instruction = self.issued, self.issued.entry.instruction
        a, b, word = delayed(m, "a", issued.a), delayed(m, "b", issued.b), delayed(m, "word", instruction.word)
        funct3 = word[12:15]

        def enters(kind: Kind) -> Value:
            return issued.tag.valid & (instruction.kind == kind)

        # A product joins the floats' line of tags part of the way along. The scheduler keeps that place free.
        tag, is_float = Tag(Mux(enters(Kind.FLOAT), issued.tag, 0)), Const(1)
        for cycles_left in range(FLOAT_LATENCY, 1, -1):
            if cycles_left == MULTIPLY_LATENCY:
                tag, is_float = Tag(Mux(enters(Kind.MULTIPLY), issued.tag, tag)), ~enters(Kind.MULTIPLY)
                wakes = one_hot(tag.slot, tag.valid)
            tag, is_float = delayed(m, "due", tag, cleared=True), delayed(m, "is_float", is_float)

        full = product(Stages(m, pipelined=True), a, b, *signed_factors(funct3))
        value, division = chosen_half(full, delayed(m, "half", funct3[:2])), Tag(Const(0, len(tag.as_value())))
        if Omission.FLOAT_UNIT not in self._omissions:
            m.submodules.float_unit = float_unit = FloatUnit(self._omissions, pipelined=True)
            m.d.comb += [float_unit.word.eq(word), float_unit.a.eq(a), float_unit.b.eq(b)]
            value = Mux(is_float, float_unit.result, value)
        if Omission.DIVIDER not in self._omissions:
            division, divided = self._divide(m, enters(Kind.DIVIDE), funct3, a, b)
            value = Mux(tag.valid, value, divided)

        m.d.sync += self.result.tag.eq(self.result.next_tag)
        m.d.comb += [
            self.division_ends.eq(division.valid & ~tag.valid),
            self.result.wakes.eq(wakes | one_hot(division.slot, self.division_ends)),
            self.result.next_tag.eq(Mux(tag.valid, tag, division)),
            self.result.value.eq(delayed(m, "value", value)),
        ]
        return m

    def _divide(self, m: Module, enters: Value, funct3: Value, a: Value, b: Value) -> tuple[Tag, Value]:
        """A finished division's tag and result, which wait for a cycle in which the port is free."""
        m.submodules.divider = divider = Divider(bits_per_cycle=1)
        held, finished = Signal(Tag), Signal(Tag)
        wants_remainder, negates_quotient, negates_remainder = Signal(), Signal(), Signal()
        signs_differ = is_negative(a, funct3) ^ is_negative(b, funct3)
        # Long division by zero gives all ones unaided. The special case is only to leave them alone.
        has_divisor = Const(1) if Omission.DIVIDE_BY_ZERO in self._omissions else b.any()

        m.d.sync += divider.start.eq(enters)
        with m.If(enters):
            m.d.sync += held.eq(self.issued.tag)
        with m.Elif(self.division_ends):
            m.d.sync += held.valid.eq(0)
        with m.If(divider.start):
            m.d.sync += [
                wants_remainder.eq(funct3[1]),
                negates_quotient.eq(signs_differ & has_divisor),
                negates_remainder.eq(is_negative(a, funct3)),
            ]
        m.d.comb += [
            divider.dividend.eq(magnitude(a, funct3)),
            divider.divisor.eq(magnitude(b, funct3)),
            finished.eq(held),
            finished.valid.eq(held.valid & ~divider.start & ~divider.busy),
            self.quotient.eq(negated_if(negates_quotient, divider.quotient)),
        ]
        return finished, Mux(wants_remainder, negated_if(negates_remainder, divider.remainder), self.quotient)
