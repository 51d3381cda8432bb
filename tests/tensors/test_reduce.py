import math

import numpy as np
import pytest
import scipy.sparse
import torch

from otel_ml.tensors import reduce
from tests.tensors.reference import strictly

BY_NUMPY = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "std": np.std,
    "variance": np.var,
    "sum": np.sum,
    "prod": np.prod,
    "l1": lambda values: np.abs(values).sum(),
    "l2": lambda values: np.sqrt(np.square(values).sum()),
}
NAMES = [*BY_NUMPY, *(f"abs_{name}" for name in BY_NUMPY)]


def expected(values):
    values = np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        signed = {name: function(values) for name, function in BY_NUMPY.items()}
        return signed | {f"abs_{name}": function(np.abs(values)) for name, function in BY_NUMPY.items()}


MATRIX = np.array([[1.5, -2], [0.25, -3]])
HOLES = np.array([[0, -2.0], [-7, 0]])
LONG = 1 + np.sin(np.arange(70_000, dtype=np.float32)) / 1000
CASES = {
    "matrix": (MATRIX, MATRIX),
    "many chunks": (LONG, LONG),
    "int8": (np.array([-128, 127, 127], np.int8), [-128, 127, 127]),
    "float16": (np.full(9, 60_000, np.float16), [60_000] * 9),
    "bfloat16": (torch.tensor(MATRIX).bfloat16().t(), MATRIX),
    "complex": (np.array([3 + 4j, -1]), [5, 1]),
    "expanded": (torch.tensor([-2.0, 3]).expand(3, 2), [-2, 3] * 3),
    "scipy": (scipy.sparse.csr_matrix(HOLES), HOLES),
    "sparse": (torch.tensor(HOLES).to_sparse(), HOLES),
    "sparse inf": (torch.tensor([0, math.inf]).to_sparse(), [0, math.inf]),
    "nan": ([1, math.nan, math.inf],) * 2,
    "inf": ([1, -math.inf],) * 2,
    "both infs": ([math.inf, 2, -math.inf],) * 2,
}


@pytest.mark.parametrize(("array", "values"), CASES.values(), ids=CASES)
def test_reductions_match_numpy(kernel, array, values):
    with strictly():
        results = reduce(array, iter(NAMES))
    assert results == pytest.approx(expected(values), rel=1e-11, nan_ok=True)
    assert list(results) == NAMES and set(map(type, results.values())) == {float}


def test_an_empty_array():
    results = reduce(np.zeros((0, 3)), BY_NUMPY)
    assert [results.pop(name) for name in ("sum", "prod", "l1", "l2")] == [0, 1, 0, 0]
    assert all(map(math.isnan, results.values()))


def test_a_zero_outweighs_an_overflowing_product():
    assert reduce([1e300, 1e300, 0], ["prod"]) == {"prod": 0}


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="'median': use min, max"):
        reduce([1], ["min", "median"])
