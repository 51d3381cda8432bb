"""Large tensors are shared between cores, with the same result."""

import threading

import numpy as np
import pytest
import torch

from otel_ml import tensors
from otel_ml.tensors import _cores, _host
from tests.tensors.reference import check

pytestmark = pytest.mark.skipif(tensors.kernel_name() == "numpy", reason="the C kernel is not built")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_number_of_cores_changes_nothing(monkeypatch, rng, dtype):
    monkeypatch.setattr(_host, "PART", 1000)
    arrays = [torch.from_numpy(rng.normal(100, 1, size)).to(dtype) for size in (0, 7, 2001, 4003, 1999)]
    arrays[3][-1] = np.nan
    arrays.append(arrays[3])
    found, threads = [], threading.enumerate()
    for cores in (1, 3):
        monkeypatch.setattr(_cores, "allowed", lambda cores=cores: cores)
        found.append(tensors.summarize_later(arrays).result())
    assert found[0] == found[1] == list(map(tensors.summarize, arrays))
    assert threading.enumerate() == threads
    for summary, array in zip(found[0], arrays, strict=True):
        check(summary, array.double().numpy())


def test_jobs_run_side_by_side_and_the_helpers_time_is_counted():
    both, before = threading.Barrier(2, timeout=60), _cores._borrowed.nanoseconds
    assert sorted(_cores.share(lambda _: both.wait(), [0, 1], 2, None)) == [0, 1]
    assert _cores._borrowed.nanoseconds > before


def test_a_helpers_failure_loses_nothing():
    caller, failed = threading.current_thread(), threading.Event()

    def double(job):
        if threading.current_thread() is not caller:
            failed.set()
            raise MemoryError
        assert failed.wait(60)
        return 2 * job

    assert _cores.share(double, [1, 2, 3], 2, None) == [2, 4, 6]


def test_no_more_cores_are_used_than_torch_may(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert _cores.allowed() == 1
