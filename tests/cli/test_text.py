import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_ml._text import duration, number, percent


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (-0.0, "0"),
        (7, "7"),
        (2.3, "2.30"),
        (-0.012345, "-0.0123"),
        (99.96, "100"),
        (1234.5, "1,234"),
        (1.23e-5, "1.2e-05"),
        (999_999.9, "1.0e+06"),
        (math.nan, "NaN"),
        (-math.inf, "-Inf"),
    ],
)
def test_number(value, text):
    assert number(value) == text


@given(st.floats(allow_nan=False, allow_subnormal=False, min_value=-1e308, max_value=1e308))
def test_any_number_is_short_and_close(value):
    assert len(number(value)) <= 9
    assert float(number(value).replace(",", "")) == pytest.approx(value, rel=0.05, abs=0)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.00084, "840 µs"),
        (0.0009999, "1.00 ms"),
        (0.01234, "12.3 ms"),
        (0.9999, "1.00 s"),
        (59.99, "1m 00s"),
        (185, "3m 05s"),
        (7199, "2h 00m"),
    ],
)
def test_a_duration_rounds_into_the_next_unit(seconds, text):
    assert duration(seconds) == text


def test_only_none_and_all_are_0_and_100_percent():
    assert [percent(share) for share in (0, 0.001, 0.256, 0.999, 1)] == ["0%", "<1%", "26%", ">99%", "100%"]
