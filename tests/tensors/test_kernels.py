"""Every path gives the SDK's buckets and accurate moments."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otel_ml.tensors import Buckets, _host, kernel_name, summarize
from tests.tensors.reference import check, exact_index, sdk_index, strictly

quick = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
LARGEST, SMALLEST_NORMAL = sys.float_info.max, sys.float_info.min


def around_bounds(dtype, exponents):
    """The floats within three steps of each bucket bound in these doublings, with both signs."""
    bounds = np.array([math.ldexp(2 ** (j / 8), exponent) for exponent in exponents for j in range(8)], dtype)
    bits = bounds.view(f"i{bounds.itemsize}")
    values = (bits[:, None] + np.arange(-3, 4, dtype=bits.dtype)).clip(0).view(dtype).ravel()
    return np.concatenate([values, -values[::2]])


def index_of_double(magnitude):
    return exact_index(max(magnitude, SMALLEST_NORMAL))


@pytest.mark.parametrize("exponents", [range(-125, 128), range(-149, -124)], ids=["normal", "subnormal"])
def test_float32_around_every_bound(run, exponents):
    values = around_bounds(np.float32, exponents)
    check(run(values), values)


def test_float64_around_bounds_is_placed_exactly(run):
    values = around_bounds(np.float64, [-1074, -1023, -1022, -500, -1, 0, 1, 77, 1023])
    check(run(values), values, index_of_double)


def test_the_sdk_differs_from_exact_placement_only_next_to_a_bound():
    values = np.abs(around_bounds(np.float64, range(-1021, 1023, 97))).tolist()
    assert {sdk_index(value) - exact_index(value) for value in values} == {-1, 0, 1}
    moved = [value * factor for value in values for factor in (1 - 1e-12, 1 + 1e-12)]
    assert list(map(sdk_index, moved)) == list(map(exact_index, moved))


def test_every_power_of_two_closes_its_bucket(run):
    values = np.ldexp(1.0, np.arange(-1074, 1024))
    check(run(values), values)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value(path, dtype):
    bits = np.arange(1 << 16, dtype=np.uint16)
    tensor = torch.from_numpy(bits.view(np.int16)).view(getattr(torch, dtype.__name__))
    with strictly():
        summary = summarize(tensor)
    check(summary, bits.view(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_bits(run, rng, dtype):
    values = np.frombuffer(rng.bytes(40_000), dtype)
    with strictly():
        summary = run(values)
    check(summary, values)


@quick
@given(st.lists(st.floats(width=32), max_size=70))
def test_any_float32(run, values):
    check(run(np.array(values, np.float32)), values)


@quick
@given(st.lists(st.floats(), max_size=40))
def test_any_float64(run, values):
    check(run(np.array(values)), values, index_of_double)


@quick
@given(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=20))
def test_any_int64(run, values):
    check(run(np.array(values, np.int64)), np.array(values, np.int64), exact_index)


def test_integers_too_fine_for_float32_keep_their_bucket(run):
    values = np.array([2**24, 2**24 + 1, 2**30 + 1, -(2**31)], np.int32)
    check(run(values), values)


@pytest.mark.parametrize("size", [1, 15, 16, 17, 2047, 2048, 2049, 2048 + 31, 3 * 2048 + 5, 2**14 + 3])
def test_sizes_around_a_block(run, rng, size):
    values = rng.standard_normal(size, np.float32).clip(-0.5) * (rng.random(size) < 0.7)
    check(run(values), values)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 1e-42, -1e-45])
@pytest.mark.parametrize("place", [0, 2047, 2048, 4100, -1])
def test_one_odd_value_anywhere(run, rng, odd, place):
    values = rng.standard_normal(2 * 2048 + 21, np.float32)
    values[place] = odd
    check(run(values), values)


@pytest.mark.parametrize("value", [0.0, -0.0, 0.1, -3e38, 1e-44, np.nan, np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constants(run, value, dtype):
    values = np.full(2500, value, dtype)
    check(run(values), values, tolerance=1e-15)


HARD_MOMENTS = {
    "large mean, float32": lambda noise: (1e6 + noise / 8).astype(np.float32),
    "large mean, float64": lambda noise: 1e9 + noise * 1e-6,
    "outlier first": lambda noise: np.concatenate([[1e12], noise]),
    "drifting": lambda noise: np.sort(noise) + 1e12,
    "largest": lambda noise: np.sign(noise[:3000]) * LARGEST,
    "huge": lambda noise: 1.5e308 + noise[:3000] * 1e300,
    "tiny": lambda noise: noise[:3000] * 1e-308,
    "subnormal": lambda noise: noise[:3000] * 1e-318,
    "zeros, then tiny, then huge": lambda noise: np.repeat([0, 1e-300, 1, 1e300], 2100) * noise[:8400],
}


@pytest.mark.parametrize("make", HARD_MOMENTS.values(), ids=HARD_MOMENTS)
def test_moments_stay_accurate(run, rng, make):
    values = make(rng.standard_normal(40_000))
    with strictly():
        summary = run(values)
    check(summary, values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
def test_flushing_subnormals_changes_nothing_and_stays_on(path, dtype):
    tensor = torch.tensor([1e-39, -3e-40, 0, 1e-7 * (dtype == torch.float16)] * 10).to(dtype)
    expected = summarize(tensor)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        summary, still_flushing = summarize(tensor), SMALLEST_NORMAL / 2 == 0
    finally:
        torch.set_flush_denormal(False)
    assert summary == expected and summary.max > 0 and still_flushing


def test_threads_share_nothing(run, rng):
    arrays = [rng.standard_normal(50_000, np.float32) * 2**i for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, arrays * 3)) == list(map(run, arrays)) * 3


def test_kernel_name(kernel):
    assert kernel_name() == kernel


needs_c = pytest.mark.skipif(kernel_name() == "numpy", reason="the C kernel is not built")


@needs_c
def test_the_c_kernel_adds_up_spans_of_different_types():
    arrays = [np.array([1e-300, 0.0]), np.arange(40, dtype=np.float32), np.ones(3, np.float16)]
    summary = _host.summarize_spans([(array.ctypes.data, array.size, array.dtype.char) for array in arrays])
    check(summary, np.concatenate(arrays))
    assert summary.negative == Buckets(0, ())


@needs_c
@pytest.mark.parametrize("span", [(0, 4, "f"), (8, -1, "f"), (8, 0, "q")])
def test_the_c_kernel_refuses_a_bad_span(span):
    with pytest.raises(ValueError, match="not a span"):
        _host.summarize_spans([span])


@needs_c
def test_an_error_between_spans_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        _host.summarize_spans((0, 0 // divisor, "f") for divisor in (1, 0))
