"""The multipliers and float units that thin lanes share."""

from amaranth import Cat, Const, Module, Mux, Value
from amaranth.lib.wiring import Component, In, Out, Signature

from forecheck_core.logic.bits import one_hot_pick, wire
from forecheck_core.logic.checker.multiply_divide import MultiplyDivide
from forecheck_core.logic.design import Sharing, Unit
from forecheck_core.logic.float_unit import FloatUnit
from forecheck_core.logic.isa import Kind, is_any
from forecheck_core.logic.record import Record

_Client = Signature({"record": In(Record), "kind": In(Kind), "confirmed": Out(1)})


def is_shared(kind: Value) -> Value:
    return is_any(kind, Kind.MULTIPLY, Kind.DIVIDE, Kind.FLOAT)


class SharedUnits(Component):
    """The queue says which lane each unit works for. It may lie: a lane that no unit serves does not pass."""

    def __init__(self, lanes: int, sharing: Sharing) -> None:
        self._units = sharing.units
        owners = In(lanes).array(len(self._units))  # One-hot.
        first = {"first_result": Out(32), "first_is_ready": Out(1)}  # For when that lane executes alone.
        super().__init__({"lanes": Out(_Client).array(lanes), "owners": owners, "quotient": In(32), **first})

    def elaborate(self, platform: None) -> Module:
        m = Module()
        records, verdicts, latest = [lane.record.as_value() for lane in self.lanes], [], {}
        for number, (sort, owner) in enumerate(zip(self._units, self.owners, strict=True)):
            record = Record(wire(m, f"record{number}", one_hot_pick(owner, records)))
            if sort == Unit.FLOAT:
                m.submodules[f"float_unit{number}"] = unit = FloatUnit(frozenset(), pipelined=False)
                m.d.comb += unit.word.eq(record.word)
                holds = Const(1)
            else:
                m.submodules[f"multiply_divide{number}"] = unit = MultiplyDivide()
                funct3 = record.word[12:15] if sort == Unit.MULTIPLY_DIVIDE else 0
                m.d.comb += [unit.funct3.eq(funct3), unit.quotient.eq(self.quotient)]
                holds = unit.quotient_holds
            m.d.comb += [unit.a.eq(record.a), unit.b.eq(record.b)]
            verdicts.append((sort, owner, holds & (unit.result == record.result)))
            latest[sort] = Cat(unit.result, holds & (owner == 1))

        for index, lane in enumerate(self.lanes):
            offers = (
                (owner == 1 << index) & sort.can_check(lane.kind, lane.record.word) & agrees
                for sort, owner, agrees in verdicts
            )
            m.d.comb += lane.confirmed.eq(Cat(offers).any())
        first = Mux(self.lanes[0].kind == Kind.FLOAT, latest[Unit.FLOAT], latest[Unit.MULTIPLY_DIVIDE])
        m.d.comb += Cat(self.first_result, self.first_is_ready).eq(first)
        return m
