"""The path for accelerators, run on CPU tensors."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from otel_ml.tensors import _torch_device, _torch_packs, _torch_private, summarize, summarize_later
from tests.tensors.reference import check
from tests.tensors.test_kernels import around_bounds
from tests.tensors.test_torch import KINDS, Wrapper, build, sample

pytestmark = pytest.mark.usefixtures("on_device")


class Operations(TorchDispatchMode):
    """Notes each operation and what it made."""

    def __init__(self):
        super().__init__()
        self.functions, self.dtypes, self.largest, self.launches = set(), set(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.functions.add(function)
        self.launches += not function.is_view
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.dtypes.add(tensor.dtype)
            if not function.is_view and tensor.layout == torch.strided:
                self.largest = max(self.largest, tensor.numel())
        return result


@pytest.fixture
def operations(monkeypatch):
    monkeypatch.setattr(_torch_private, "_GUARDS", ())
    return Operations()


@pytest.fixture
def without_float64(monkeypatch):
    monkeypatch.setattr(_torch_device, "has_float64", lambda device: False)


def test_no_operation_needs_a_value_on_the_host(operations):
    tensors = [build(make) for name, make in KINDS.items() if name.startswith(("coo", "csr", "exp", "col"))]
    tensors += [sample().long(), sample().bool(), sample().cfloat(), sample().bfloat16()]
    with operations:
        summarize_later(tensors)
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [function for function in operations.functions if waits & set(function.tags)]
    names = {function.overloadpacket.__name__ for function in operations.functions}
    assert "index_add_" in names and not names & {"_coalesce", "_to_dense", "index_put_"}


def test_results_come_in_one_transfer_behind_one_event(monkeypatch):
    log, state = [], SimpleNamespace(done=False)
    event = SimpleNamespace(
        record=lambda stream: log.append("record"),
        query=lambda: state.done,
        synchronize=lambda: log.append("wait"),
    )
    move = torch.Tensor.to

    def to(tensor, target, **options):
        if isinstance(target, str):
            log.append(options)
        return move(tensor, target, **options)

    monkeypatch.setattr(torch.cpu, "Event", lambda: event)
    monkeypatch.setattr(torch.Tensor, "to", to)
    pending = summarize_later([torch.full((3,), 1.0), [2], torch.tensor([3]), torch.empty(0)])
    assert not pending.ready()
    state.done = True
    assert pending.ready() and log == [{"non_blocking": True, "copy": True}, "record"]
    assert [summary.count and summary.max for summary in pending.result()] == [1, 2, 3, 0]
    assert pending.result()[0].count == 3 and not log[2:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_launches_do_not_grow_with_the_number_of_tensors(operations, dtype):
    values, launches = sample(20_011).to(dtype), []
    for number in (3, 30, 300):
        tensors, operations.launches = [each.clone() for each in values.tensor_split(number)], 0
        with operations:
            summarize_later(tensors)
        launches.append(operations.launches)
    assert launches[0] == launches[1] == launches[2] < 100


@pytest.mark.parametrize("pack_size", [50, 700, 10**6])
@pytest.mark.parametrize("wide", [True, False])
def test_tensors_that_share_a_pack_keep_their_own_values(monkeypatch, pack_size, wide):
    monkeypatch.setattr(_torch_packs, "PACK_SIZE", pack_size)
    monkeypatch.setattr(_torch_device, "has_float64", lambda device: wide)
    odd = torch.tensor([torch.nan, 0, torch.inf, -2, torch.nan])
    tensors = [sample(999) + 1e4, odd, torch.empty(0), sample(3, 7).t() * 1e-30, odd[:1], sample(1) * 1e30]
    tensors += [
        odd.half(),
        sample(60).half(),
        torch.arange(9),
        torch.zeros(0).long(),
        torch.arange(70) - 2**40,
    ]
    for summary, tensor in zip(summarize_later(tensors).result(), tensors, strict=True):
        check(summary, tensor, tolerance=1e-11 if wide else 1e-5)


def test_values_that_must_be_worked_out_are_not_all_held_at_once(monkeypatch):
    copies, held = [], []

    def dequantize(tensor):
        held.append(sum(each() is not None for each in copies))
        copy = tensor.inner.clone()
        copies.append(weakref.ref(copy.untyped_storage()))
        return copy

    monkeypatch.setattr(Wrapper, "dequantize", dequantize, raising=False)
    for summary in summarize_later([Wrapper(sample()) for _ in range(5)]).result():
        check(summary, sample())
    assert len(held) == 5 and max(held) <= 1


def test_nothing_is_queued_while_a_graph_is_captured(monkeypatch, operations):
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    tensors = [sample(), sample()[:, 1], sample().long()]
    with operations:
        pending = summarize_later(tensors)
    assert pending.ready() and [each.count for each in pending.result()] == [0, 0, 0]
    assert operations.functions <= {torch.ops.aten.empty.memory_format}


def test_a_device_without_events(monkeypatch):
    monkeypatch.delattr(torch.cpu, "Event")
    pending = summarize_later([sample()])
    assert pending.ready()
    check(pending.result()[0], sample())


def test_a_tensor_may_change_once_it_is_queued():
    tensor = sample()
    pending = summarize_later([tensor])
    tensor.zero_()
    check(pending.result()[0], sample())


def test_a_large_tensor_is_worked_on_in_pieces(monkeypatch, operations):
    monkeypatch.setattr(_torch_packs, "PACK_SIZE", 5000)
    tensor = (sample(4, 12_000) + 1e5)[:, 1:]
    tensor[1] = torch.nan
    with operations:
        pending = summarize_later([tensor])
    check(pending.result()[0], tensor)
    assert operations.largest < tensor.numel() / 2


WITHOUT_FLOAT64 = {
    "bounds": lambda: torch.from_numpy(around_bounds(np.float32, [-149, -130, -3, 0, 127])),
    "large mean": lambda: sample(5000) / 8 + 1e6,
    "constant": lambda: torch.full((5000,), 0.1),
    "huge": lambda: sample(100).sign() * 3.4e38,
    "tiny": lambda: sample(100) * 1e-30,
    "not finite": lambda: torch.tensor([1, torch.nan, -torch.inf, 0]).half(),
    "int64": lambda: torch.tensor([2**40, 2**40 + 2**10, -3, 0]),
    "int32": lambda: torch.tensor([[2**24 + 1, 5], [1, 2]], dtype=torch.int32)[:1, 0],
}


@pytest.mark.usefixtures("without_float64")
@pytest.mark.parametrize("make", WITHOUT_FLOAT64.values(), ids=WITHOUT_FLOAT64)
def test_a_device_without_float64(operations, make):
    tensor = make()
    with operations:
        pending = summarize_later([torch.tensor([True]), tensor])
    check(pending.result()[1], tensor, tolerance=1e-5)
    assert torch.float64 not in operations.dtypes


@pytest.mark.usefixtures("without_float64")
def test_complex_values_without_float64():
    summary = summarize(torch.tensor([3 + 4j, 1j]))
    check(summary, [5, 1])
    assert summary.magnitudes
