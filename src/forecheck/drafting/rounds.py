"""Grows the trees of all the requests in a pass together, so that they share each step of the draft model too."""

from collections.abc import Callable, Mapping, Sequence

from forecheck.drafting.costs import CostCurve
from forecheck.drafting.market import Market
from forecheck.drafting.model import expand
from forecheck.drafting.planner import Bid, Planner
from forecheck.drafting.tree import Guess

# Past this many rows, time is proportional to them on any device.
_MOST_PRICED = 2047
_FEWEST_PRICED = 7


def grow_trees(planners: Sequence[Planner], market: Market) -> list[list[Guess]]:
    """The guesses to check, for planners that have begun."""
    priced = -1  # The cost of a step is worked out once for a pass, unless a later one is larger.
    while bids := {planner: bid for planner in planners if (bid := planner.bid())}:
        if (rows := sum(bid.rows for bid in bids.values())) > priced:
            priced = max(rows, _FEWEST_PRICED)
            seconds = _step_seconds(next(planner.model.costs for planner in bids if planner.model), priced)
        winners = _winners(bids, market, seconds)
        steps = {
            planner: places for planner, bid in bids.items() if (places := planner.settle(bid, planner in winners))
        }
        if not steps:
            break
        market.drafting_seconds += seconds(sum(map(len, steps.values())))
        proposals = expand({planner.model: places for planner, places in steps.items() if planner.model})
        for (planner, places), own in zip(steps.items(), proposals, strict=True):
            for place, proposal in zip(places, own, strict=True):
                planner.graft(place, proposal)
    best = market.winners()
    return [planner.choose(best) for planner in planners]


def _step_seconds(costs: CostCurve, most: int) -> Callable[[int], float]:
    """The time of a step, by rows. Bids may count whole prompts, which are too long to price row by row."""
    table = costs.seconds(last := min(most, _MOST_PRICED))
    return lambda rows: table[rows] if rows <= last else table[last] * rows / last


def _winners(bids: Mapping[Planner, Bid], market: Market, seconds: Callable[[int], float]) -> set[Planner]:
    """Each bid must pay for its own rows, and together they must pay for the step, unless that runs anyway."""
    surplus = market.surplus()
    certain = {planner for planner, bid in bids.items() if bid.hopes is None}
    hopeful = {
        planner: bid.hopes
        for planner, bid in bids.items()
        if bid.hopes and market.surplus(bid.hopes) - surplus > market.rate * (seconds(bid.rows) - seconds(1))
    }
    gain = market.surplus([reach for hopes in hopeful.values() for reach in hopes]) - surplus
    rows = sum(bids[planner].rows for planner in hopeful)
    return certain | hopeful.keys() if certain or gain > market.rate * seconds(rows) else certain
