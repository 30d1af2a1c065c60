"""`select_rows`, against a search of every subset of draft tokens."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forecheck.drafting.budget import select_rows


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1), max_size=6), st.lists(st.floats(0.01, 1), min_size=1, max_size=6))
def test_no_other_choice_of_rows_gains_more(probs, prices):
    count, gain = select_rows(probs, prices)
    sizes = range(min(len(probs), len(prices)) + 1)
    assert gain == pytest.approx(max(sum(subset) - sum(prices[:n]) for n in sizes for subset in combinations(probs, n)))
    assert gain == pytest.approx(sum(sorted(probs)[::-1][:count]) - sum(prices[:count]))
