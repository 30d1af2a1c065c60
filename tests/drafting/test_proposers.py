"""The choice of rows."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forecheck.drafting.budget import select_rows


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1), max_size=6), st.lists(st.floats(0.01, 1), min_size=1, max_size=6))
def test_no_other_choice_of_rows_gains_more(chances, prices):
    count, gain = select_rows(chances, prices)
    sizes = range(min(len(chances), len(prices)) + 1)
    assert gain == pytest.approx(max(sum(own) - sum(prices[:n]) for n in sizes for own in combinations(chances, n)))
    assert gain == pytest.approx(sum(sorted(chances)[::-1][:count]) - sum(prices[:count]))
