"""Boolean formulas as shared gates, and the SAT solver that decides them."""

from collections.abc import Iterable, Sequence
from functools import reduce

from pysat.solvers import Cadical195  # type: ignore[import-untyped]

from forecheck_core.errors import CoreError

Bit = int  # A literal as in DIMACS: `-bit` is its negation.
Word = list[Bit]  # Lowest bit first.
TRUE, FALSE = 1, -1

_CONFLICTS_PER_QUESTION = 2_000_000


def constant(value: int, width: int) -> Word:
    return [TRUE if value >> place & 1 else FALSE for place in range(width)]


class Formula:
    def __init__(self) -> None:
        self._solver = Cadical195(bootstrap_with=[[TRUE]])
        self._variables = 1
        self._gates: dict[tuple[Bit, Bit, Bit], Bit] = {}
        self._not_in_solver: dict[Bit, tuple[Bit, Bit, Bit]] = {}

    def arbitrary(self, width: int) -> Word:
        self._variables += width
        return list(range(self._variables - width + 1, self._variables + 1))

    def both(self, x: Bit, y: Bit) -> Bit:
        if x == FALSE or y == FALSE or x == -y:
            return FALSE
        if x in (TRUE, y):
            return y
        if y == TRUE:
            return x
        return self._gate(min(x, y), max(x, y), FALSE)

    def select(self, condition: Bit, if_true: Bit, if_false: Bit) -> Bit:
        if if_true == if_false:
            return if_true
        if TRUE in (abs(condition), abs(if_true), abs(if_false)):
            return -self.both(-self.both(condition, if_true), -self.both(-condition, if_false))
        return self._gate(condition, if_true, if_false)

    def differs(self, x: Bit, y: Bit) -> Bit:
        return self.select(x, -y, y)

    def all(self, bits: Iterable[Bit]) -> Bit:
        return reduce(self.both, bits, TRUE)

    def any(self, bits: Iterable[Bit]) -> Bit:
        return -self.all(-bit for bit in bits)

    def implies(self, premise: Bit, conclusion: Bit) -> Bit:
        return -self.both(premise, -conclusion)

    def matches(self, x: Word, y: Word) -> list[Bit]:
        """For each place, whether the two words agree there."""
        return [self.select(p, q, -q) for p, q in zip(x, y, strict=True)]

    def equal(self, x: Word, y: Word) -> Bit:
        return self.all(self.matches(x, y))

    def has_value(self, x: Word, value: int) -> Bit:
        return self.equal(x, constant(value, len(x)))

    def greater(self, x: Word, y: Word) -> Bit:
        is_greater = FALSE
        for p, q in zip(x, y, strict=True):
            is_greater = self.select(self.select(p, q, -q), is_greater, p)
        return is_greater

    def exceeds(self, x: Word, value: int) -> Bit:
        return self.greater(x, constant(value, len(x)))

    def plus(self, x: Word, carry: Bit) -> Word:
        return [self.differs(bit, self.all([carry, *x[:place]])) for place, bit in enumerate(x)]

    def choose(self, condition: Bit, if_true: Word, if_false: Word) -> Word:
        return [self.select(condition, p, q) for p, q in zip(if_true, if_false, strict=True)]

    def assume(self, premise: Bit, conclusions: Iterable[Bit]) -> None:
        for conclusion in conclusions:
            self._load([premise, conclusion])
            self._solver.add_clause([-premise, conclusion])

    def is_possible(self, bits: Sequence[Bit]) -> bool:
        self._load(bits)
        self._solver.conf_budget(_CONFLICTS_PER_QUESTION)
        answer: bool | None = self._solver.solve_limited(assumptions=bits)
        if answer is None:
            raise CoreError("The SAT solver gave up, with neither a proof nor a counterexample.")
        return answer

    def _gate(self, condition: Bit, if_true: Bit, if_false: Bit) -> Bit:
        inputs = condition, if_true, if_false
        if inputs not in self._gates:
            [gate] = self.arbitrary(1)
            self._gates[inputs], self._not_in_solver[gate] = gate, inputs
        return self._gates[inputs]

    def _load(self, bits: Iterable[Bit]) -> None:
        """Gives the solver the gates behind `bits`, so that it never sees logic that no question depends on."""
        pending = list(bits)
        while pending:
            gate = abs(pending.pop())
            if inputs := self._not_in_solver.pop(gate, None):
                condition, if_true, if_false = inputs
                self._solver.append_formula(
                    [
                        [-condition, -if_true, gate],
                        [-condition, if_true, -gate],
                        [condition, -if_false, gate],
                        [condition, if_false, -gate],
                        # These follow from the four above, and let the solver propagate more.
                        [-if_true, -if_false, gate],
                        [if_true, if_false, -gate],
                    ]
                )
                pending += inputs


class UninterpretedFunction:
    """Any function at all: it is known only that equal arguments give equal values."""

    def __init__(self, formula: Formula, width: int) -> None:
        self._formula = formula
        self._width = width
        self._calls: list[tuple[Word, Word]] = []

    def __call__(self, argument: Word) -> Word:
        f = self._formula
        value = f.arbitrary(self._width)
        for earlier_argument, earlier_value in self._calls:
            f.assume(f.equal(argument, earlier_argument), f.matches(value, earlier_value))
        self._calls.append((argument, value))
        return value
