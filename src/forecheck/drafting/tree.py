"""One request's guesses for one pass, as proposers add to them."""

from collections.abc import Iterable, Iterator, Sequence

from forecheck import _core
from forecheck.backends.costs import MAX_ROWS
from forecheck.drafting.acceptance import AcceptanceCounts, AcceptanceEstimator
from forecheck.drafting.draft_token import DraftToken, Origin, Source, outcomes
from forecheck.drafting.tree_constraint import TreeConstraint
from forecheck.sampling.rules import Proposal
from forecheck.sampling.sampler import CHOICES

MOST_GUESSES = MAX_ROWS - 1
# In tokens. Even where the kernels give a row for nothing, Python does not.
LOWEST_PRICE = 0.03


class DraftTree:
    """Equal guesses merge, and each has a path probability, by which it competes for a row."""

    is_fixed = False

    def __init__(
        self,
        tokens: Sequence[int],
        root: DraftToken,
        depth: int,
        constraint: TreeConstraint,
        acceptance: AcceptanceEstimator,
        branches: bool,
    ) -> None:
        self.tokens = tokens  # the prompt and the answer so far, lent to the proposers for this step
        self.root = root
        self.guesses = [root]  # parents come before children
        self.depth = depth  # how far it may grow
        self.branches = branches  # whether the target checks more than one branch in a pass
        self.constraint = constraint
        self.acceptance = acceptance
        self.min_path_probability = LOWEST_PRICE  # the path probability below which a guess has no hope of a row
        self._credits: list[tuple[Iterable[int], Origin]] = []
        self._add_forced(root)
        self.forced = len(self.guesses) - 1  # the tokens that a grammar puts right after the root

    def add_chain(self, tokens: Iterable[int], match: int, source: Source) -> None:
        """Adds a run below the root, as far as it is legal and likely. `match` tokens of the text led to it."""
        for length, guess in enumerate(self._descend(tokens, source), match):
            guess.match = max(length, guess.match or 0)
            guess.is_private |= source.is_private
            self._rate(guess)
            if guess.path_probability < self.min_path_probability:
                break
            self._add_forced(guess)
        self._update_path_probabilities()

    def add_choices(self, place: DraftToken, proposal: Proposal, source: Source) -> None:
        """Adds the best of what a model expects after `place`, and rates the guesses already there by it."""
        ids, confidences, draw = proposal
        choices = [draw.token] if draw else _core.best_ids(ids, confidences, CHOICES)
        place.favourite, place.draw = choices[0], draw
        tokens = [*place.children, *(token for token in choices if token not in place.children)]
        for token, confidence in zip(tokens, _core.values_at(ids, confidences, tokens), strict=True):
            if token in place.children:
                place.children[token].confidence = confidence
            elif token == place.favourite or confidence * place.path_probability >= self.min_path_probability / 2:
                self._child(place, token, source).confidence = confidence
        self._rate_children(place)
        self._update_path_probabilities()
        for child in place.children.values():
            if child.path_probability >= self.min_path_probability:
                self._add_forced(child)

    def credit(self, tokens: Iterable[int], origin: Origin) -> None:
        """Gives `origin` the credit for those of its `tokens` that get checked, whoever adds them."""
        self._credits.append((tokens, origin))

    def finish(self, selected: Iterable[DraftToken]) -> list[DraftToken]:
        """The guesses to check, parents first. `selected` are those of any request that are worth a row."""
        for tokens, origin in self._credits:
            guess = self.root
            for token in tokens:
                if token not in guess.children:
                    break
                guess = guess.children[token]
                guess.origin = origin
        checked = self._checked(selected)
        for row, node in enumerate(checked, 1):
            node.row = row
        return checked

    def learn(self, accepted: Sequence[DraftToken], last_token: int) -> None:
        for parent, token in outcomes(self.root, accepted, last_token):
            self.acceptance.learn(parent, token)

    def _checked(self, selected: Iterable[DraftToken]) -> list[DraftToken]:
        wanted = [guess for guess in selected if guess.path[0] is self.root][:MOST_GUESSES]
        # The rejection rule is exact only if no draw can escape its judgement.
        wanted += [guess for guess in self.guesses if guess.draw]
        return list(_likeliest_first(self.root, {step for guess in wanted for step in guess.branch()}))

    def _descend(self, tokens: Iterable[int], source: Source) -> Iterator[DraftToken]:
        """The guesses along `tokens`, added if need be, for as long as the grammar agrees."""
        tip = self.root
        for token in tokens:
            if token not in tip.children and not self.constraint.admits(tip, token):
                return
            yield (tip := self._child(tip, token, source))

    def _child(self, parent: DraftToken, token: int, source: Source | None) -> DraftToken:
        """The child with this token. A new one comes from `source`, or else from the grammar."""
        if token not in parent.children:
            origin = source.origin if source else "grammar"
            parent.children[token] = DraftToken(token, origin, (*parent.path, parent), source)
            self.guesses.append(parent.children[token])
        return parent.children[token]

    def _add_forced(self, node: DraftToken) -> None:
        """Adds the tokens that the grammar forces after a new node."""
        while self.constraint.has_grammar and node.grammar_state == "unasked" and node.depth < self.depth:
            forced = self.constraint.forced_after(node)
            node.grammar_state = "none" if forced is None else "free"
            for token in (forced or [])[: self.depth - node.depth]:
                node.grammar_state = "forced"
                node = self._child(node, token, None)
                self._rate(node)

    def _rate_children(self, parent: DraftToken) -> None:
        for child, prob in zip(parent.children.values(), self.acceptance.accept_probs(parent), strict=True):
            child.accept_prob = prob

    def _rate(self, guess: DraftToken) -> None:
        self._rate_children(guess.parent)
        guess.path_probability = guess.parent.path_probability * guess.accept_prob

    def _update_path_probabilities(self) -> None:
        """If the target takes only chains, a guess that has a likelier sibling is never checked."""
        for guess in self.guesses[1:]:
            parent = guess.path[-1]
            counts = self.branches or guess is max(parent.children.values(), key=lambda child: child.accept_prob)
            guess.path_probability = parent.path_probability * guess.accept_prob if counts else 0.0


class FixedChain(DraftTree):
    """One chain from one source, all of which is checked, whatever the clock and the load.

    Of the runs on offer it takes the one with the longest match, if that is at least `least_match`.
    """

    is_fixed = True

    def __init__(
        self, tokens: Sequence[int], root: DraftToken, depth: int, constraint: TreeConstraint, least_match: int
    ) -> None:
        super().__init__(tokens, root, depth, constraint, AcceptanceEstimator(AcceptanceCounts()), branches=False)
        self._least_match = least_match

    def add_chain(self, tokens: Iterable[int], match: int, source: Source) -> None:
        chain, tip = self.guesses.copy(), self.root
        for tip in self._descend(tokens, source) if match >= self._least_match else ():
            self._add_forced(tip)
        if tip.depth > self.forced:
            self._least_match = match + 1
        self._end_at(tip if tip.depth > self.forced else chain[-1])

    def add_choices(self, place: DraftToken, proposal: Proposal, source: Source) -> None:
        ids, confidences, place.draw = proposal
        if place.grammar_state != "forced" and place in self.guesses:
            token = place.draw.token if place.draw else int(ids[confidences.argmax()])
            self._end_at(self._child(place, token, source))

    def learn(self, accepted: Sequence[DraftToken], last_token: int) -> None:
        """It has no chances to correct."""

    def _checked(self, selected: Iterable[DraftToken]) -> list[DraftToken]:
        return self.guesses[1:]

    def _end_at(self, tip: DraftToken) -> None:
        self._add_forced(tip)
        while tip.grammar_state == "forced":
            (tip,) = tip.children.values()
        self.guesses[1:] = tip.branch()


def _likeliest_first(parent: DraftToken, chosen: set[DraftToken]) -> Iterator[DraftToken]:
    """Depth first, so that the likeliest branch is cached where it will stay."""
    for child in sorted(filter(chosen.__contains__, parent.children.values()), key=lambda child: -child.accept_prob):
        yield child
        yield from _likeliest_first(child, chosen)
