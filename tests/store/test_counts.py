"""The C module writes bucket counts as Python does."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_ml.store import _counts_python, counts

EDGES = [0, 9, 10, 127, 128, 255, 256, 2**16 - 1, 2**16, 2**32 - 1, 2**32, 2**63, 2**64 - 1]


@given(st.lists(st.sampled_from(EDGES) | st.integers(0, 2**64 - 1), max_size=5))
def test_any_counts(values):
    assert json.loads(f"[{counts.quoted(values)}]") == list(map(str, values))
    for name in counts.__all__:
        expected = getattr(_counts_python, name)(values)
        for given_as in (values, tuple(values), np.array(values, np.uint64)):
            assert getattr(counts, name)(given_as) == expected


@pytest.mark.skipif(counts.quoted is _counts_python.quoted, reason="the C module is not built")
@pytest.mark.parametrize("values", [[1, -1], [2**64], ["1"], None])
def test_what_is_no_count_is_refused(values):
    with pytest.raises((OverflowError, TypeError)):
        counts.varints(values)
