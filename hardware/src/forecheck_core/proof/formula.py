"""Boolean formulas as shared gates, and the SAT solver that decides them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pysat.solvers import Cadical195  # type: ignore[import-untyped]

from forecheck_core.errors import CoreError

Bit = int  # A literal as in DIMACS: `-bit` is its negation.
Word = list[Bit]  # Lowest bit first.
TRUE, FALSE = 1, -1

_CONFLICTS_PER_QUERY = 2_000_000
# CaDiCaL's inprocessing passes. Each visits the whole formula, which is wasted on thousands of small queries.
_INPROCESSING_PASSES = ("compact", "decompose", "elim", "lucky", "probe", "subsume", "ternary", "vivify", "walk")
# Its two ways to backtrack less far. With them, the same queries take a third longer.
_LAZY_BACKTRACKING = ("chrono", "ilb")


def constant(value: int, width: int) -> Word:
    return [TRUE if value >> place & 1 else FALSE for place in range(width)]


class _Mux(NamedTuple):
    condition: Bit
    if_true: Bit
    if_false: Bit


_Gate = _Mux | frozenset[Bit]  # A multiplexer, or an AND of any number of bits.


class Formula:
    """Builds gates with structural hashing, and answers queries about them with an incremental SAT solver."""

    def __init__(self, *, simplifies: bool = False) -> None:
        """`simplifies` turns on the solver's inprocessing, which suits a few hard queries about the whole formula."""
        self._solver = Cadical195()
        if not simplifies:
            self._solver.configure(dict.fromkeys(_INPROCESSING_PASSES + _LAZY_BACKTRACKING, 0))
        self._variables = 1
        self._gates: dict[_Gate, Bit] = {}
        self._not_in_solver: dict[Bit, _Gate] = {}
        # Each bit's literal in the solver. Numbering them as they are loaded leaves out the logic that no query uses.
        self._literals: dict[Bit, int] = {}
        self._add([TRUE])

    def arbitrary(self, width: int) -> Word:
        """A word of fresh, unconstrained variables."""
        self._variables += width
        return list(range(self._variables - width + 1, self._variables + 1))

    def both(self, x: Bit, y: Bit) -> Bit:
        if x == FALSE or y == FALSE or x == -y:
            return FALSE
        if x in (TRUE, y):
            return y
        if y == TRUE:
            return x
        return self._gate(frozenset((x, y)))

    def select(self, condition: Bit, if_true: Bit, if_false: Bit) -> Bit:
        if if_true == if_false:
            return if_true
        if TRUE in (abs(condition), abs(if_true), abs(if_false)):
            return -self.both(-self.both(condition, if_true), -self.both(-condition, if_false))
        # Put the multiplexer in canonical form, so that equal gates are shared.
        if condition < 0:
            condition, if_true, if_false = -condition, if_false, if_true
        if if_true < 0:
            return -self.select(condition, -if_true, -if_false)
        if if_true == -if_false and if_true < condition:
            condition, if_true, if_false = if_true, condition, -condition
        return self._gate(_Mux(condition, if_true, if_false))

    def differs(self, x: Bit, y: Bit) -> Bit:
        return self.select(x, -y, y)

    def all(self, bits: Iterable[Bit]) -> Bit:
        inputs = frozenset(bits) - {TRUE}
        if FALSE in inputs:
            return FALSE
        return self._gate(inputs) if len(inputs) > 1 else min(inputs, default=TRUE)

    def any(self, bits: Iterable[Bit]) -> Bit:
        return -self.all(-bit for bit in bits)

    def implies(self, premise: Bit, conclusion: Bit) -> Bit:
        return -self.both(premise, -conclusion)

    def matches(self, x: Word, y: Word) -> list[Bit]:
        """For each bit position, whether the two words agree there."""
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
        """Adds the constraint that `premise` implies each conclusion."""
        for conclusion in conclusions:
            for clause in self._as_clauses(conclusion):
                self._load([premise, *clause])
                self._add([-premise, *clause])

    def follows(self, premise: Bit, conclusion: Bit) -> bool:
        """Whether `conclusion` holds in every assignment in which `premise` does."""
        return not any(
            self.is_possible([premise, *(-bit for bit in clause)]) for clause in self._as_clauses(conclusion)
        )

    def is_possible(self, bits: Sequence[Bit]) -> bool:
        """Whether the conjunction of `bits` is satisfiable."""
        self._load(bits)
        self._solver.conf_budget(_CONFLICTS_PER_QUERY)
        answer: bool | None = self._solver.solve_limited(assumptions=self._for_solver(bits))
        if answer is None:
            raise CoreError("The SAT solver gave up, with neither a proof nor a counterexample.")
        return answer

    def _as_clauses(self, bit: Bit) -> list[list[Bit]]:
        """Clauses that assert `bit`. An equality of two bits, the usual case, takes two and needs no solver gate."""
        if isinstance(gate := self._not_in_solver.get(abs(bit)), _Mux):
            sign = 1 if bit > 0 else -1
            return [[-gate.condition, sign * gate.if_true], [gate.condition, sign * gate.if_false]]
        return [] if bit == TRUE else [[bit]]

    def _gate(self, gate: _Gate) -> Bit:
        if (output := self._gates.get(gate)) is None:
            self._variables += 1
            output = self._gates[gate] = self._variables
            self._not_in_solver[output] = gate
        return output

    def _load(self, bits: Iterable[Bit]) -> None:
        """Gives the solver the gates behind `bits`, so that it holds only logic that a query depends on."""
        pending = list(bits)
        while pending:
            output = abs(pending.pop())
            if gate := self._not_in_solver.pop(output, None):
                for clause in _gate_clauses(output, gate):
                    self._add(clause)
                pending += gate

    def _add(self, clause: Sequence[Bit]) -> None:
        self._solver.add_clause(self._for_solver(clause))

    def _for_solver(self, bits: Sequence[Bit]) -> list[int]:
        literals = self._literals
        for bit in bits:
            if bit not in literals:
                variable = len(literals) // 2 + 1
                literals[abs(bit)], literals[-abs(bit)] = variable, -variable
        return [literals[bit] for bit in bits]


def _gate_clauses(output: Bit, gate: _Gate) -> list[list[Bit]]:
    """The Tseitin encoding of one gate."""
    if not isinstance(gate, _Mux):
        return [[output, *(-bit for bit in gate)], *([-output, bit] for bit in gate)]
    condition, if_true, if_false = gate
    clauses = [
        [-condition, -if_true, output],
        [-condition, if_true, -output],
        [condition, -if_false, output],
        [condition, if_false, -output],
    ]
    if if_true != -if_false:
        # These follow from the four above, and let the solver propagate more.
        clauses += [[-if_true, -if_false, output], [if_true, if_false, -output]]
    return clauses


class UninterpretedFunction:
    """A function of which the solver knows only that equal arguments give equal values (Ackermann's reduction)."""

    def __init__(self, formula: Formula, width: int) -> None:
        self._formula = formula
        self._width = width
        self._calls: list[tuple[Word, Word]] = []

    def __call__(self, argument: Word) -> Word:
        f = self._formula
        value = f.arbitrary(self._width)
        for earlier_argument, earlier_value in self._calls:
            if (is_same := f.equal(argument, earlier_argument)) != FALSE:
                f.assume(is_same, f.matches(value, earlier_value))
        self._calls.append((argument, value))
        return value
