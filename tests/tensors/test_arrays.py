"""Arrays that are not torch's."""

import pickle
import subprocess
import sys
import tracemalloc
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pandas
import pytest
import scipy.sparse
import torch

from otel_ml.tensors import has_data, is_shard, reduce, shape_of, summarize, summarize_later, to_numpy
from tests.tensors.reference import check, strictly

EXTENDED = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float4_e2m1fn", "int4"]
DTYPES = [*"?bBhHiIqQefdg", ">e", ">f", ">d", ">i", *(getattr(ml_dtypes, name) for name in EXTENDED)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(kernel, rng, dtype):
    array = rng.normal(3, 3, (7, 9)).clip(0 if np.dtype(dtype).kind == "u" else -7, 7).astype(dtype)
    with strictly():
        summary, copy = summarize(array), to_numpy(array)
    check(summary, array)
    check(summary, copy)
    assert copy.dtype.isnative and copy.dtype.type.__module__ == "numpy"


@pytest.mark.parametrize("dtype", ["F", "D", "G", ">F", ">D"])
def test_complex_values_are_magnitudes(kernel, dtype):
    summary = summarize(np.array([3 + 4j, -2j, 0, complex("nan"), complex("inf")], dtype))
    check(summary, [5, 2, 0, np.nan, np.inf])
    assert summary.magnitudes and not summarize([5.0]).magnitudes


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)


def field(array):
    records = np.zeros(array.shape, [("flag", "?"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "transposed": lambda a: a.transpose(2, 0, 1),
    "reversed": lambda a: a[::-1, :, ::-2],
    "column": lambda a: a[:, 3, 4],
    "broadcast": lambda a: np.broadcast_to(a[:, :1, 0], (3, 6, 4)),
    "broadcast scalar": lambda a: np.broadcast_to(a[0, 0, 0], (3, 4)),
    "windows": lambda a: np.lib.stride_tricks.sliding_window_view(a[0, 0], 3),
    "no axes": lambda a: a[0, 0, 0, ...],
    "scalar": lambda a: a[0, 0, 0],
    "empty": lambda a: a[:, :0],
    "unaligned": unaligned,
    "field": field,
    "matrix": lambda a: a[0].view(np.matrix),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, ml_dtypes.bfloat16])
def test_every_layout(kernel, rng, layout, dtype):
    array = layout(rng.normal(0, 9, (6, 5, 7)).astype(dtype))
    check(summarize(array), array)
    copy = to_numpy(array)
    assert type(copy) is np.ndarray and copy.flags.c_contiguous and copy.flags.owndata
    assert copy.shape == shape_of(array) == array.shape
    assert copy.tolist() == np.asarray(array).astype(float).tolist()


@pytest.mark.parametrize("shape", [(2, 70_001), (301, 400)])
def test_a_strided_array_of_many_chunks(kernel, rng, shape):
    array = rng.standard_normal(shape, np.float32)[:, ::2]
    check(summarize(array), array)


def test_a_huge_broadcast_is_read_once():
    summary = summarize(np.broadcast_to([3.0, np.nan], (10**12, 2)))
    assert (summary.count, summary.nan_count, summary.l2) == (10**12, 10**12, 3e6)
    assert list(summary.positive.bucket_counts) == [10**12]


def test_masked_values_are_left_out(kernel, rng):
    array = np.ma.masked_less(rng.standard_normal((200, 200)), 1).T
    check(summarize(array), array.compressed())
    check(summarize(np.ma.masked_all(3)), [])
    check(summarize([np.ma.masked_equal([1, 2], 1), [3, 4]]), [2, 3, 4])
    np.testing.assert_equal(to_numpy(np.ma.masked_equal([1, 2], 1)), [np.nan, 2])


class WithArray:
    def __array__(self, dtype=None, copy=None):
        return np.array([1.0, -2.0])


class WithDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize(
    ("array", "values"),
    [
        (3, 3),
        (True, 1),
        ([], []),
        ([[1, 2.5], (3, -4)], [[1, 2.5], [3, -4]]),
        (range(3), [0, 1, 2]),
        ([2**70, -(10**400), Fraction(1, 4), Decimal("1.5")], [2.0**70, -np.inf, 0.25, 1.5]),
        ([torch.ones((), requires_grad=True), torch.tensor(2.0).bfloat16()], [1, 2]),
        (pandas.DataFrame({"a": [True, False], "b": [1.5, 2]}), [[1, 1.5], [0, 2]]),
        (WithArray(), [1, -2]),
        (WithDLPack(np.array([1.0, 5.0])), [1, 5]),
        (WithDLPack(torch.tensor([1.0, 5.0]).bfloat16()), [1, 5]),
    ],
)
def test_whatever_converts_to_an_array(array, values):
    with strictly():
        check(summarize(array), values)
    assert to_numpy(array).tolist() == values
    assert shape_of(array) == np.shape(values)
    assert has_data(array) and not is_shard(array)


def holding_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("array", "name"),
    [
        (None, "NoneType"),
        ("1.5", "str"),
        (b"15", "bytes"),
        ({"a": 1}, "dict"),
        (object(), "object"),
        ([1, None], "list of NoneType"),
        ([1, "2"], "list of text"),
        ([[1], [2, 3]], "list .* differ in shape"),
        ([1, [2]], "list .* differ in shape"),
        (holding_itself(), "list"),
        (np.array(["1"], object), "ndarray of str"),
        (np.zeros(2, "datetime64[s]"), "datetime64"),
        (np.zeros(2, "timedelta64[s]"), "timedelta64"),
        (np.zeros(2, [("a", "f4")]), "ndarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_numbers_is_refused_by_name(array, name):
    with strictly(), pytest.raises(TypeError, match=name):
        summarize(array)


def test_text_can_be_copied_but_objects_cannot():
    assert to_numpy(["a", "bc"]).tolist() == ["a", "bc"]
    assert to_numpy(np.array([b"a", b"bc"], object)).dtype == "S2"
    for array in (None, np.zeros(2, "datetime64[s]")):
        with pytest.raises(TypeError, match="expected an array"):
            to_numpy(array)


def with_duplicates():
    return scipy.sparse.csr_matrix(([1.0, 2, 5, -5, -4], [0, 0, 1, 1, 3], [0, 2, 5, 5, 5]), shape=(4, 4))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_scipy_sparse(kernel, form):
    matrix, dense = with_duplicates().asformat(form), with_duplicates().toarray()
    before = pickle.dumps(matrix)
    check(summarize(matrix), dense)
    assert pickle.dumps(matrix) == before
    assert to_numpy(matrix).tolist() == dense.tolist()


def test_a_huge_sparse_matrix_is_never_made_dense():
    matrix = scipy.sparse.coo_matrix(([2.0], ([5], [7])), shape=(10**9, 10**9))
    assert summarize(matrix).zero_count == 10**18 - 1
    assert reduce(matrix, ["min", "sum"]) == {"min": 0, "sum": 2}
    with pytest.raises(ValueError, match="limit is 8,388,608"):
        to_numpy(matrix)


LARGE = {
    "float32": lambda a: a,
    "strided": lambda a: a[:, ::2],
    "swapped": lambda a: a.astype(">f"),
    "int8": lambda a: a.astype(np.int8),
    "bfloat16": lambda a: a.astype(ml_dtypes.bfloat16),
    "complex": lambda a: a.view(np.complex64),
    "masked": lambda a: np.ma.masked_less(a, 0),
}


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_extra_memory_is_bounded(kernel, make):
    array = make(np.arange(-(10**6), 10**6, dtype=np.float32).reshape(2, -1) / 10**4)
    tracemalloc.start()
    try:
        summarize(array)
        reduce(array, ["abs_std", "sum"])
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()


def test_summarize_later_has_read_host_arrays_when_it_returns():
    arrays = [np.ones(3), torch.full((2,), 2.0), [3]]
    pending = summarize_later(arrays)
    for array in arrays:
        array[0] = 9
    assert pending.ready()
    assert [summary.max for summary in pending.result()] == [1, 2, 3]


def test_no_framework_is_imported_and_no_compiler_needed():
    program = """if True:
        import sys
        sys.modules["otel_ml.tensors._kernel"] = None
        from otel_ml import tensors
        assert tensors.summarize([[1, 2]]).mean == 1.5 and tensors.kernel_name() == "numpy"
        tensors.to_numpy([1]), tensors.reduce([1], ["l1"]), tensors.has_data(1), tensors.shape_of(1)
        assert not {"torch", "scipy", "ml_dtypes", "opentelemetry"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)
