import sys

import numpy as np
import pytest
import torch

import otel_ml
from otel_ml.tensors import shape_of, summarize, to_numpy
from tests.tensors.test_arrays import WithDLPack

GRID = torch.arange(-6.0, 6.0).reshape(3, 4).bfloat16()


@pytest.mark.parametrize("tensor", [GRID, GRID.T, GRID[1:, ::2], GRID[1, 1], GRID[:0], GRID[:1].expand(2, 4)])
def test_bfloat16_needs_no_framework(tensor, monkeypatch):
    expected, holders = tensor.float().numpy(), tensor._use_count()
    monkeypatch.setitem(sys.modules, "jax.dlpack", None)
    monkeypatch.delattr(torch, "from_dlpack")
    array = WithDLPack(tensor)
    np.testing.assert_array_equal(to_numpy(array), expected, strict=True)
    assert shape_of(array) == expected.shape
    assert summarize(array).count == expected.size
    assert tensor._use_count() == holders


def test_other_types_go_through_a_framework_that_has_them():
    assert to_numpy(WithDLPack(GRID.to(torch.float8_e4m3fn))).tolist() == GRID.tolist()


def test_by_hand(record):
    with record(collections="default") as recorded, otel_ml.step():
        otel_ml.save_tensor("x", {"a": WithDLPack(np.arange(3))})
        otel_ml.save_scalar("one", WithDLPack(np.array([1.5])))
    assert recorded.run.tensor("x/a").value(0).tolist() == [0, 1, 2]
    assert recorded.values("one") == [1.5]
