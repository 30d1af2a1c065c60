"""What is chosen when the logic is built."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from amaranth import Value

from forecheck_core.logic.isa import Kind, is_any

MAX_CHECKERS = 64


class Omission(StrEnum):
    """A rare case that the fast core may be built to get wrong, or a whole unit that it may leave to the checker."""

    DIVIDE_BY_ZERO = "divide-by-zero"
    NAN = "nan"
    SUBNORMAL = "subnormal"
    DIVIDER = "divider"
    FLOAT_UNIT = "float-unit"


Omissions = frozenset[Omission]
RARE_CASES = (Omission.DIVIDE_BY_ZERO, Omission.NAN, Omission.SUBNORMAL)
_WHOLE_UNITS = {Omission.DIVIDER: Kind.DIVIDE, Omission.FLOAT_UNIT: Kind.FLOAT}


def omitted_kinds(omissions: Omissions) -> list[Kind]:
    return [kind for unit, kind in _WHOLE_UNITS.items() if unit in omissions]


class Unit(Enum):
    LOW_MULTIPLIER = auto()  # For `mul` alone, which is most products and needs a third of the gates.
    MULTIPLY_DIVIDE = auto()
    FLOAT = auto()

    def can_check(self, kind: Value, word: Value) -> Value:
        if self == Unit.LOW_MULTIPLIER:
            return (kind == Kind.MULTIPLY) & (word[12:14] == 0)
        return kind == Kind.FLOAT if self == Unit.FLOAT else is_any(kind, Kind.MULTIPLY, Kind.DIVIDE)


@dataclass(frozen=True)
class Sharing:
    """Thin lanes share these units and a memory in banks, in place of two units and three ports each."""

    low_multipliers: int = 2
    float_units: int = 2
    backlog_rows: int = 3

    @property
    def units(self) -> list[Unit]:
        """In the order in which they are booked."""
        return [*[Unit.LOW_MULTIPLIER] * self.low_multipliers, Unit.MULTIPLY_DIVIDE, *[Unit.FLOAT] * self.float_units]


@dataclass(frozen=True)
class Design:
    checkers: int = 20
    omissions: Omissions = frozenset(RARE_CASES)
    sharing: Sharing | None = None

    @property
    def cache_key(self) -> str:
        """Equal for equal designs in every process, which the order of a set is not."""
        return repr((self.checkers, sorted(self.omissions), self.sharing))


class Machine(StrEnum):
    DEFAULT = "default"
    PRACTICAL = "practical"

    @property
    def design(self) -> Design:
        return Design() if self == Machine.DEFAULT else Design(8, sharing=Sharing())

    @property
    def ratio(self) -> int:
        return 20 if self == Machine.DEFAULT else 4
