"""The tree of one request's draft tokens for one pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from forecheck import _core
from forecheck.backends.cache_spec import MAX_DRAFT_TOKENS
from forecheck.drafting.acceptance import AcceptanceCounts, AcceptanceEstimator
from forecheck.drafting.draft_token import DraftToken, Origin, Source
from forecheck.drafting.tree_constraint import TreeConstraint
from forecheck.sampling.rules import Proposal
from forecheck.sampling.sampler import NUM_TOP_CHOICES

# The lowest price of a row, in tokens. Even a row that is free in the kernels takes some time in Python.
_MIN_ROW_PRICE = 0.03
_MAX_CHOICES = 12  # of a draft model, at one node of the largest trees


@dataclass(eq=False)
class DraftTree:
    """Merges the proposers' draft tokens, and gives each a path probability, by which it competes for a row."""

    is_fixed = False

    tokens: Sequence[int]  # the prompt and the answer so far, lent to the proposers for this step
    root: DraftToken
    max_depth: int
    constraint: TreeConstraint
    acceptance: AcceptanceEstimator
    can_branch: bool  # whether the target can verify more than one branch in a pass
    max_tokens: int = MAX_DRAFT_TOKENS  # that the target may verify

    def __post_init__(self) -> None:
        self.nodes = [self.root]  # parents come before children
        # Only a slow target has large trees. Its time is worth fewer tokens, so less likely nodes pay for their rows.
        self.min_row_price = _MIN_ROW_PRICE * MAX_DRAFT_TOKENS / self.max_tokens
        self._num_choices = min(NUM_TOP_CHOICES * self.max_tokens // MAX_DRAFT_TOKENS, _MAX_CHOICES)
        self.min_path_prob = self.min_row_price  # a node below this has no hope of a row
        self._credits: list[tuple[Iterable[int], Origin]] = []
        self._add_forced(self.root)
        self.num_forced = len(self.nodes) - 1  # tokens that a grammar forces right after the root

    def add_chain(self, tokens: Iterable[int], match_length: int, source: Source) -> None:
        """Adds a chain below the root, as far as it is legal and likely. `match_length` tokens of text led to it."""
        for length, node in enumerate(self._descend(tokens, source), match_length):
            node.match_length = max(length, node.match_length or 0)
            node.is_private |= source.is_private
            self._estimate(node)
            if node.path_prob < self.min_path_prob:
                break
            self._add_forced(node)
        self._update_path_probs()

    def add_proposal(self, node: DraftToken, proposal: Proposal, source: Source) -> None:
        """Adds a draft model's best choices below `node`, and rates the existing children by its confidence."""
        ids, confidences, draw = proposal
        choices = [draw.token] if draw else _core.best_ids(ids, confidences, self._num_choices)
        node.top_choice, node.draw = choices[0], draw
        tokens = [*node.children, *(token for token in choices if token not in node.children)]
        for token, confidence in zip(tokens, _core.values_at(ids, confidences, tokens), strict=True):
            if token in node.children:
                node.children[token].confidence = confidence
            elif token == node.top_choice or confidence * node.path_prob >= self.min_path_prob / 2:
                self._get_or_add_child(node, token, source).confidence = confidence
        self._estimate_children(node)
        self._update_path_probs()
        for child in node.children.values():
            if child.path_prob >= self.min_path_prob:
                self._add_forced(child)

    def credit(self, tokens: Iterable[int], origin: Origin) -> None:
        """Attributes this chain's tokens to `origin` in the stats, whichever proposer added them."""
        self._credits.append((tokens, origin))

    def finalize(self, selected: Iterable[DraftToken]) -> list[DraftToken]:
        """Assigns rows, and returns the nodes to verify, parents first. `selected` may hold other trees' nodes too."""
        for tokens, origin in self._credits:
            node = self.root
            for token in tokens:
                if token not in node.children:
                    break
                node = node.children[token]
                node.origin = origin
        verified = self._nodes_to_verify(selected)
        for row, node in enumerate(verified, 1):
            node.row = row
        return verified

    def learn(self, accepted: Sequence[DraftToken], last_token: int) -> None:
        """Counts, for each node of the accepted branch, the token that the target chose after it."""
        for parent, token in zip([self.root, *accepted], [*(node.token for node in accepted), last_token], strict=True):
            self.acceptance.learn(parent, token)

    def _nodes_to_verify(self, selected: Iterable[DraftToken]) -> list[DraftToken]:
        wanted = [node for node in selected if node.ancestors[0] is self.root][: self.max_tokens]
        # The rejection rule is exact only if every draw is judged, and a draw is judged from its parent's row.
        wanted += [node for node in self.nodes if node.draw]
        return list(_likeliest_first(self.root, {node for tip in wanted for node in tip.branch()}))

    def _descend(self, tokens: Iterable[int], source: Source) -> Iterator[DraftToken]:
        """Yields the nodes along `tokens`, adding those that are missing, until the constraint forbids one."""
        tip = self.root
        for token in tokens:
            if token not in tip.children and not self.constraint.admits(tip, token):
                return
            yield (tip := self._get_or_add_child(tip, token, source))

    def _get_or_add_child(self, parent: DraftToken, token: int, source: Source | None) -> DraftToken:
        """The child with this token, added if need be. A `source` of None means that the grammar forces it."""
        if token not in parent.children:
            origin = source.origin if source else "grammar"
            parent.children[token] = DraftToken(token, origin, (*parent.ancestors, parent), source)
            self.nodes.append(parent.children[token])
        return parent.children[token]

    def _add_forced(self, node: DraftToken) -> None:
        """Adds the tokens that the grammar forces after a new node."""
        while self.constraint.has_grammar and node.grammar_state == "unasked" and node.depth < self.max_depth:
            forced = self.constraint.forced_after(node)
            node.grammar_state = "none" if forced is None else "free"
            for token in (forced or [])[: self.max_depth - node.depth]:
                node.grammar_state = "forced"
                node = self._get_or_add_child(node, token, None)
                self._estimate(node)

    def _estimate_children(self, parent: DraftToken) -> None:
        for child, prob in zip(parent.children.values(), self.acceptance.accept_probs(parent), strict=True):
            child.accept_prob = prob

    def _estimate(self, node: DraftToken) -> None:
        self._estimate_children(node.parent)
        node.path_prob = node.parent.path_prob * node.accept_prob

    def _update_path_probs(self) -> None:
        """Recomputes every `path_prob`. Without branching, a node that has a likelier sibling gets 0."""
        for node in self.nodes[1:]:
            parent = node.parent
            is_eligible = self.can_branch or node is max(parent.children.values(), key=lambda child: child.accept_prob)
            node.path_prob = parent.path_prob * node.accept_prob if is_eligible else 0.0


class FixedChain(DraftTree):
    """The draft of `speculation=N`: one chain from one proposer, all verified, whatever the timings and the load.

    Of the chains that proposers offer, the one with the longest match wins, if that is at least `min_match`.
    """

    is_fixed = True

    def __init__(
        self, tokens: Sequence[int], root: DraftToken, max_depth: int, constraint: TreeConstraint, min_match: int
    ) -> None:
        super().__init__(tokens, root, max_depth, constraint, AcceptanceEstimator(AcceptanceCounts()), can_branch=False)
        self._min_match = min_match

    def add_chain(self, tokens: Iterable[int], match_length: int, source: Source) -> None:
        chain, tip = self.nodes.copy(), self.root
        for tip in self._descend(tokens, source) if match_length >= self._min_match else ():
            self._add_forced(tip)
        if tip.depth > self.num_forced:
            self._min_match = match_length + 1
        self._end_at(tip if tip.depth > self.num_forced else chain[-1])

    def add_proposal(self, node: DraftToken, proposal: Proposal, source: Source) -> None:
        ids, confidences, node.draw = proposal
        if node.grammar_state != "forced" and node in self.nodes:
            token = node.draw.token if node.draw else int(ids[confidences.argmax()])
            self._end_at(self._get_or_add_child(node, token, source))

    def learn(self, accepted: Sequence[DraftToken], last_token: int) -> None:
        """A fixed chain uses no estimates, so outcomes are not counted."""

    def _nodes_to_verify(self, selected: Iterable[DraftToken]) -> list[DraftToken]:
        return self.nodes[1:]

    def _end_at(self, tip: DraftToken) -> None:
        """Makes the chain run to `tip`, and on through any tokens that the grammar forces."""
        self._add_forced(tip)
        while tip.grammar_state == "forced":
            (tip,) = tip.children.values()
        self.nodes[1:] = tip.branch()


def _likeliest_first(parent: DraftToken, chosen: set[DraftToken]) -> Iterator[DraftToken]:
    """Orders the `chosen` nodes depth first, so that the likeliest branch need not move in the KV cache if accepted."""
    for child in sorted(filter(chosen.__contains__, parent.children.values()), key=lambda child: -child.accept_prob):
        yield child
        yield from _likeliest_first(child, chosen)
