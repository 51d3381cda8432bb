"""Torch tensors of every kind, on the host paths and on the one meant for accelerators."""

import contextlib
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from otel_ml import tensors
from otel_ml.tensors import has_data, is_shard, reduce, shape_of, summarize, summarize_later, to_numpy
from tests.tensors.reference import check, strictly


def sample(*shape):
    return torch.randn(shape or (4, 6), generator=torch.Generator().manual_seed(0))


def build(make):
    """Torch warns of its own experimental tensors as they are made."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make()


NAMES = ["bool", "float16", "bfloat16", "float32", "float64"]
NAMES += [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NAMES += [name for name in dir(torch) if name.startswith("float8_")]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("step", [1, 2])
def test_every_dtype(path, name, step):
    values = sample() * 20
    tensor = (values.abs() if name.startswith("u") else values).to(getattr(torch, name))[:, ::step]
    with strictly():
        summary, copy = summarize(tensor), to_numpy(tensor)
    check(summary, tensor.double())
    assert copy.tolist() == tensor.double().tolist()
    assert copy.dtype == ("float32" if name.startswith(("bfloat", "float8")) else name)


@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64, torch.complex128])
def test_complex_values_are_magnitudes(path, dtype):
    tensor = build(lambda: torch.tensor([3 + 4j, -2j, 0, complex("inf")]).to(dtype).conj())
    with strictly():
        summary, copy = summarize(tensor), to_numpy(tensor)
    check(summary, [5, 2, 0, np.inf])
    assert summary.magnitudes and copy[0] == 3 - 4j


class Tagged(torch.Tensor):
    """An ordinary subclass, which has its own memory."""


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*tree_map_only(cls, lambda tensor: tensor.inner, args), **kwargs or {})
        return tree_map_only(torch.Tensor, cls, result)


def uncoalesced():
    return torch.sparse_coo_tensor([[2, 0, 2, 1, 1], [1, 3, 1, 0, 0]], [1.0, -4, 2, 5, -5], (3, 4))


def per_channel():
    scales = torch.tensor([0.1, 0.2, 0.3, 0.4])
    return torch.quantize_per_channel(sample(), scales, torch.zeros(4, dtype=torch.long), 0, torch.qint8)


KINDS = {
    "parameter": lambda: torch.nn.Parameter(sample()),
    "result": lambda: sample().requires_grad_() * 2,
    "scalar": lambda: torch.tensor(2.5),
    "empty": lambda: torch.zeros(3, 0),
    "offset": lambda: sample()[2:],
    "transposed": lambda: sample().t(),
    "overlapping": lambda: sample().as_strided((3, 3), (1, 1)),
    "column": lambda: sample()[:, 1],
    "one of a column": lambda: sample()[:1, 1],
    "expanded": lambda: sample(3, 1).expand(2, 3, 5),
    "channels last": lambda: sample(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "negated view": lambda: torch._neg_view(sample()),
    "imaginary part": lambda: torch.view_as_complex(sample(5, 2)).conj().imag,
    "inference": torch.inference_mode()(sample),
    "symbolic zero": lambda: torch._efficientzerotensor((2, 3)),
    "subclass": lambda: sample().as_subclass(Tagged),
    "coo": lambda: sample().relu().to_sparse().requires_grad_(),
    "coo, duplicates": uncoalesced,
    "coo, more entries than places": lambda: torch.sparse_coo_tensor([[0, 1, 0, 0]], [1, 2, 3, 4], (2,)),
    "coo, one place": lambda: torch.sparse_coo_tensor([[1, 1]], [1.0, 2], (3,)),
    "coo, rows": lambda: torch.sparse_coo_tensor([[3, 0, 3, 3]], sample().round().bfloat16(), (5, 6)),
    "coo, bool": lambda: torch.sparse_coo_tensor([[1, 1, 0]], [True, True, False], (3,)),
    "coo, empty": lambda: torch.zeros(2, 2).to_sparse(),
    "csr": lambda: sample().relu().to_sparse_csr(),
    "csc": lambda: sample().relu().to_sparse_csc(),
    "bsr": lambda: sample().relu().to_sparse_bsr((2, 2)),
    "bsc": lambda: sample().relu().to_sparse_bsc((2, 2)),
    "quantized": lambda: torch.quantize_per_tensor(sample(), 0.1, 30, torch.quint8).t(),
    "quantized, 4 bits": lambda: torch.quantize_per_tensor(sample(), 0.5, 8, torch.quint4x2),
    "quantized per channel": per_channel,
}
if torch.backends.mkldnn.is_available():
    KINDS["mkldnn"] = lambda: sample().to_mkldnn()


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_every_kind(path, make):
    tensor = build(make)
    values = (tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()).clone().tolist()
    with strictly():
        summary, copy = summarize(tensor), to_numpy(tensor)
        assert has_data(tensor) and not is_shard(tensor)
    check(summary, values)
    assert copy.tolist() == values and copy.flags.c_contiguous and copy.flags.owndata
    assert copy.shape == shape_of(tensor) == tensor.shape


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_quantized_tensor_is_read_in_pieces(axis):
    values = sample(3, 300_000)
    scales = torch.linspace(0.01, 0.1, values.shape[axis])
    tensor = build(lambda: torch.quantize_per_channel(values, scales, scales.long(), axis, torch.qint8))
    assert summarize(tensor)[6:] == summarize(tensor.dequantize())[6:]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize("transposed", [False, True])
def test_nested(path, layout, transposed):
    rows = [sample(2, 3, 4), sample(5, 3, 4)]
    tensor = build(lambda: torch.nested.nested_tensor(rows, layout=layout, requires_grad=True))
    tensor = tensor.transpose(2, 3) if transposed else tensor
    with strictly():
        check(summarize(tensor), torch.cat(rows))
    rows_shape = (7,) if layout == torch.jagged else (2, 5)
    assert shape_of(tensor) == rows_shape + ((4, 3) if transposed else (3, 4))
    with pytest.raises(TypeError, match="ragged"):
        to_numpy(tensor)


def test_the_holes_of_a_jagged_tensor_are_left_out():
    padded = sample(2, 5, 3)
    tensor = torch.nested.narrow(padded, 1, torch.tensor([0, 1]), torch.tensor([2, 3]), layout=torch.jagged)
    check(summarize(tensor), torch.cat([padded[0, :2], padded[1, 1:4]]))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_duplicates_that_torch_cannot_add(path, dtype):
    tensor = build(lambda: torch.sparse_coo_tensor([[0, 0, 1]], torch.ones(3).to(dtype), (3,)))
    check(summarize(tensor), [2, 1, 0])


def test_wrapper_subclasses(path):
    check(summarize(Wrapper(sample())), sample())
    masked = build(lambda: torch.masked.masked_tensor(sample(), sample() > 0))
    with strictly():
        check(summarize(masked), sample()[sample() > 0])


def test_an_opaque_tensor_is_refused_by_name(path):
    opaque = Wrapper(sample())
    opaque.other = sample()
    with pytest.raises(TypeError, match="Wrapper"):
        summarize(opaque)
    with pytest.raises(TypeError, match="bits8"):
        summarize(torch.zeros(2, dtype=torch.uint8).view(torch.bits8))


def released(view):
    whole = sample()
    tensor = view(whole)
    whole.untyped_storage().resize_(0)
    return tensor


WITHOUT_DATA = {
    "meta": lambda: torch.empty(2, 3, device="meta"),
    "fake": lambda: FakeTensorMode().from_tensor(sample()),
    "lazy": lambda: torch.nn.LazyLinear(3).weight,
    "lazy buffer": lambda: torch.nn.UninitializedBuffer(),
    "released": lambda: released(lambda whole: whole),
    "released view": lambda: released(lambda whole: whole[2:]),
}


@pytest.mark.parametrize("make", WITHOUT_DATA.values(), ids=WITHOUT_DATA)
def test_a_tensor_without_data_is_empty(path, make):
    tensor = build(make)
    with strictly():
        check(summarize(tensor), [])
        assert not has_data(tensor) and isinstance(shape_of(tensor), tuple)
    with pytest.raises(ValueError, match="holds no data"):
        to_numpy(tensor)


def test_a_sparse_gradient_is_neither_changed_nor_made_dense(path):
    gradient = build(lambda: torch.sparse_coo_tensor([[7, 9, 7]], torch.ones(3, 16), (10**12, 16)))
    summary = summarize(gradient)
    assert (summary.count, summary.zero_count, summary.max) == (16 * 10**12, 16 * 10**12 - 32, 2)
    assert not gradient.is_coalesced() and gradient._values().eq(1).all()
    with pytest.raises(ValueError, match="not made dense"):
        to_numpy(gradient)


@pytest.mark.parametrize("placement", ["Shard", "Replicate"])
def test_a_dtensor_is_its_local_shard(path, placement):
    """The other rank does not exist, so nothing can have been gathered."""
    dtensor = pytest.importorskip("torch.distributed._tensor")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        placements = [dtensor.Shard(0) if placement == "Shard" else dtensor.Replicate()]
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        tensor = torch.nn.Parameter(dtensor.DTensor.from_local(sample(), mesh, placements, run_check=False))
        check(summarize(tensor), sample())
        assert is_shard(tensor) == (placement == "Shard")
        assert shape_of(tensor) == to_numpy(tensor).shape == (4, 6)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        torch.func.grad,
        torch.func.functionalize,
        lambda f: torch.func.vmap(torch.func.grad(f)),
    ],
)
def test_inside_a_transform(path, transform):
    seen = []

    def function(tensor):
        seen.append(summarize(tensor))
        return tensor.sum()

    transform(function)(sample())
    check(seen[0], sample())


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
def test_the_tracer_records_none_of_it(path):
    seen = []

    def function(tensor):
        seen.append(summarize(tensor.t()))
        return tensor + 1

    traced = build(lambda: torch.jit.trace(function, sample(), check_trace=False))
    check(seen[0], sample())
    assert {node.kind() for node in traced.graph.nodes()} == {"prim::Constant", "aten::add"}


def test_inside_a_compiled_function_nothing_of_ours_is_compiled():
    targets = set()

    def backend(module, inputs):
        targets.update(node.target for node in module.graph.nodes if node.op.startswith("call"))
        return module

    @torch.compile(backend=backend)
    def function(tensor):
        tensor = tensor.neg()
        return summarize(tensor), reduce(tensor, ["abs_max"]), to_numpy(tensor), has_data(tensor)

    values = torch.arange(6)
    summary, reductions, copy, filled = function(values)
    check(summary, -values)
    assert (reductions, copy.tolist(), filled) == ({"abs_max": 5}, (-values).tolist(), True)
    assert targets == {"neg"}


@contextlib.contextmanager
def setting(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "default device": lambda: torch.device("meta"),
    "default dtype": lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "deterministic": lambda: setting(torch._C._set_deterministic_algorithms, True, False),
    "inference": torch.inference_mode,
    "fake": FakeTensorMode,
}


@pytest.mark.parametrize("context", SETTINGS.values(), ids=SETTINGS)
def test_global_settings_change_nothing(path, context):
    tensors = [sample(), sample()[:, ::2], sample().half(), (sample() * 9).int(), build(uncoalesced)]
    expected = summarize_later(tensors).result()
    with context():
        summaries, copy = summarize_later(tensors).result(), to_numpy(tensors[1])
    assert summaries == expected
    assert copy.tolist() == tensors[1].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nothing_is_left_behind(path, dtype):
    tensor = sample().to(dtype).requires_grad_()
    before, state = (tensor.tolist(), tensor._version), torch.get_rng_state()
    with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        pending = summarize_later([tensor, tensor.t()])
        to_numpy(tensor)[:] = 0
    assert (tensor.tolist(), tensor._version) == before and torch.equal(torch.get_rng_state(), state)
    assert tensor.untyped_storage().resizable()
    reference = weakref.ref(tensor)
    gc.disable()
    try:
        del tensor
        assert reference() is None
    finally:
        gc.enable()
    assert pending.result()[0].count == 24


class Forbid(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        pytest.fail(f"the program's own mode saw {function}")


def test_dispatch_modes_see_none_of_it(path):
    tensor = sample()[:, ::2]
    with Forbid():
        summary = summarize(tensor)
    check(summary, tensor)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_glance_agrees_with_the_long_way_and_leaves_the_tensor_free(dtype):
    tensor = torch.linspace(-2, 3, 24).reshape(2, 3, 4).to(dtype)
    expected = tensor.clone().numpy()
    seen = tensors.glance(tensor, values=True)
    if tensors.kernel_name() == "numpy":
        assert seen is None
        return
    assert (seen.shape, *tensors.summarize_glanced([seen])) == ((2, 3, 4), tensors.summarize(expected))
    assert tensors.glance(tensor.transpose(0, 1), values=True) is None
    tensor.zero_().resize_(1000)
    np.testing.assert_array_equal(seen.values, expected, strict=True)
