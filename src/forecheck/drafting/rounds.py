"""Grows the trees of all the requests in a pass together, so that they share each step of the draft model too."""

from collections.abc import Callable, Mapping, Sequence

from forecheck.drafting.budget import RowBudget
from forecheck.drafting.costs import CostCurve
from forecheck.drafting.model import expand
from forecheck.drafting.planner import DraftStep, Planner
from forecheck.drafting.tree import Guess

# Past this many rows, time is proportional to them on any device.
_MOST_PRICED = 2047
_FEWEST_PRICED = 7


def grow_trees(planners: Sequence[Planner], budget: RowBudget) -> list[list[Guess]]:
    """The guesses to check, for planners that have begun."""
    priced = -1  # The cost of a step is worked out once for a pass, unless a later one is larger.
    while draft_steps := {planner: draft_step for planner in planners if (draft_step := planner.draft_step())}:
        if (rows := sum(draft_step.rows for draft_step in draft_steps.values())) > priced:
            priced = max(rows, _FEWEST_PRICED)
            seconds = _step_seconds(next(planner.model.costs for planner in draft_steps if planner.model), priced)
        selected = _select(draft_steps, budget, seconds)
        steps = {
            planner: places
            for planner, draft_step in draft_steps.items()
            if (places := planner.places_to_read(draft_step, planner in selected))
        }
        if not steps:
            break
        budget.drafting_seconds += seconds(sum(map(len, steps.values())))
        proposals = expand({planner.model: places for planner, places in steps.items() if planner.model})
        for (planner, places), own in zip(steps.items(), proposals, strict=True):
            for place, proposal in zip(places, own, strict=True):
                planner.graft(place, proposal)
    best = budget.selected()
    return [planner.choose(best) for planner in planners]


def _step_seconds(costs: CostCurve, most: int) -> Callable[[int], float]:
    """The time of a step, by rows. Steps may count whole prompts, which are too long to price row by row."""
    table = costs.seconds(last := min(most, _MOST_PRICED))
    return lambda rows: table[rows] if rows <= last else table[last] * rows / last


def _select(
    draft_steps: Mapping[Planner, DraftStep], budget: RowBudget, seconds: Callable[[int], float]
) -> set[Planner]:
    """Each request must pay for its own rows, and together they must pay for the step, unless that runs anyway."""
    net_gain = budget.net_gain()
    certain = {planner for planner, draft_step in draft_steps.items() if draft_step.expected is None}
    promising = {
        planner: draft_step.expected
        for planner, draft_step in draft_steps.items()
        if draft_step.expected
        and budget.net_gain(draft_step.expected) - net_gain > budget.rate * (seconds(draft_step.rows) - seconds(1))
    }
    gain = (
        budget.net_gain([path_probability for expected in promising.values() for path_probability in expected])
        - net_gain
    )
    rows = sum(draft_steps[planner].rows for planner in promising)
    return certain | promising.keys() if certain or gain > budget.rate * seconds(rows) else certain
