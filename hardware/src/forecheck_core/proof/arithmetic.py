"""Claims about the lane's multiplier, at a width that SAT can manage."""

from collections.abc import Iterator

from forecheck_core.logic.checker.multiply_divide import MultiplyDivide
from forecheck_core.logic.system import to_verilog
from forecheck_core.proof.claim import Claim
from forecheck_core.proof.formula import Formula
from forecheck_core.proof.netlist import synthesise
from forecheck_core.proof.specification import dividing, specification


def arithmetic_claims(f: Formula, width: int) -> Iterator[Claim]:
    unit, _ = synthesise(to_verilog(MultiplyDivide(width), "unit"), "unit").cycle(f, {})
    m_extension, operands = specification(f"m_extension -chparam XLEN {width}"), {"a": unit["a"], "b": unit["b"]}
    right, _ = m_extension.cycle(f, operands | {"funct3": unit["funct3"]})
    division, _ = m_extension.cycle(f, operands | {"funct3": dividing(unit["funct3"])})
    divides, [holds] = unit["funct3"][2], unit["quotient_holds"]
    is_right = f.matches(unit["result"], right["result"])
    is_true_quotient = f.equal(unit["quotient"], division["result"])
    yield Claim(f"At {width} bits, products are right", [(-divides, [*is_right, holds])])
    yield Claim(f"At {width} bits, a quotient that holds gives the right result", [(f.both(divides, holds), is_right)])
    yield Claim(f"At {width} bits, the true quotient holds", [(f.both(divides, is_true_quotient), [holds])])
