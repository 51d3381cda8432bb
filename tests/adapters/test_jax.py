"""JAX has no adapter: its loops are marked by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import otel_ml
from otel_ml.tensors import jax_arrays
from tests.recorded import ROOT, Recorded, python
from tests.tensors.test_arrays import WithDLPack


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    params: dict
    key: jax.Array
    width: int = dataclasses.field(default=3, metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Bag:
    def __init__(self, *items):
        self.items = items

    def tree_flatten(self):
        return self.items, None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(*items)


def value(recorded, name, step=0):
    return recorded.run.tensor(name).value(step)


def test_pytrees_and_random_keys(record, warnings_said):
    keys = jax.random.split(jax.random.key(7), 3)
    of_integers = jax.grad(lambda n: 1.0 * n, allow_int=True)(1)
    state = State({"w": jnp.ones((2, 2)), "bag": Bag(jnp.zeros(1), [1, 2], None), "n": of_integers}, keys)
    with record(collections="all") as recorded, otel_ml.step():
        otel_ml.save_tensor("state", state)
    names = ["state/key", "state/params/bag/0", "state/params/bag/1", "state/params/w"]
    assert recorded.run.tensor_names() == names
    assert value(recorded, "state/key").tolist() == jax.random.key_data(keys).tolist()
    assert recorded.run.tensor("state/key").shape(0) == (3, 2)
    assert not warnings_said()


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4", "uint32"],
)
def test_every_type(record, warnings_said, dtype):
    array = jnp.array([0, 1, 4]).astype(dtype)
    with record(collections="default") as recorded, otel_ml.step():
        otel_ml.save_tensor("x", array)
        otel_ml.save_scalar("last", array[2])
    assert value(recorded, "x").tolist() == [0, 1, 4]
    assert (recorded.summary("x").max, recorded.values("last"), warnings_said()) == (4, [4], [])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_through_dlpack(dtype):
    assert otel_ml.summarize(WithDLPack(jnp.array([-1, 4], dtype))).mean == 1.5


def test_a_saved_array_can_still_be_donated_but_a_donated_one_is_not_saved(record, warnings_said):
    double = jax.jit(lambda tree: jax.tree.map(lambda x: 2 * x, tree), donate_argnums=0)
    with record(collections="default", save_interval=1) as recorded:
        new = [jnp.ones(4) + 0, jnp.ones(()) + 0, jnp.ones(2) + 0]
        for _ in otel_ml.steps(range(3)):
            otel_ml.save_tensor("before", new)
            old, new = new, double(new)
            assert all(each.is_deleted() for each in old)
            otel_ml.save_tensor("after", [*old, new[0]])
            otel_ml.save_scalar("gone", old[1])
    assert [value(recorded, "before/0", step)[0] for step in range(3)] == [1, 2, 4]
    assert recorded.run.tensor_names(regex="after") == ["after/3"]
    assert ["donated or deleted" in each for each in warnings_said()] == [True, True]


def slowly(count):
    """The next count, which JAX takes long to compute, on a thread of its own."""
    work = jax.lax.fori_loop(0, 50, lambda _, a: jnp.tanh(a @ a), jnp.full((400, 400), count))
    return count + 1 + 0 * work[0, 0]


def test_a_scalar_is_not_waited_for_and_survives_donation(record, warnings_said):
    advance, count, unfinished = jax.jit(slowly, donate_argnums=0), jnp.zeros(()) + 0, []
    with record() as recorded:
        for _ in otel_ml.steps(range(4)):
            count = advance(count)
            otel_ml.save_scalar("loss", count)
            otel_ml.save_scalar("replaced", count)
            otel_ml.save_scalar("replaced", -1.0)
            unfinished.append(not count.is_ready())
        otel_ml.save_scalar("afterwards", advance(count))
    assert any(unfinished)
    assert recorded.values("loss") == [1, 2, 3, 4]
    assert recorded.values("replaced") == [-1] * 4
    assert (recorded.numbers("afterwards"), recorded.values("afterwards")) == ([3], [5])
    assert value(recorded, "scalar/loss", 2).tolist() == [3]
    assert not warnings_said()


def test_a_guard_against_transfers_is_the_programs_not_ours(record, warnings_said):
    advance, count = jax.jit(slowly), jnp.zeros(())
    with record() as recorded, otel_ml.step(), jax.transfer_guard("disallow_explicit"):
        otel_ml.save_scalar("ready", count)
        otel_ml.save_scalar("late", advance(count))
        otel_ml.save_tensor("count", count)
    assert (recorded.values("ready"), recorded.values("late"), warnings_said()) == ([0], [1], [])


def test_a_scalar_that_never_arrives_is_left_out(record, warnings_said, monkeypatch):
    lost = jnp.ones(()) + 0
    lost.delete()
    monkeypatch.setattr(jax_arrays, "copy_if_unfinished", lambda value: lost)
    with record() as recorded, otel_ml.step():
        otel_ml.save_scalar("lost", jnp.ones(()))
        otel_ml.save_scalar("kept", 1.0)
    (warning,) = warnings_said()
    assert "'lost' is not recorded" in warning
    assert recorded.run.scalar_names() == ["kept"]


TRANSFORMS = {
    "jit": jax.jit,
    "grad": jax.grad,
    "vmap": jax.vmap,
    "all": lambda function: jax.jit(jax.vmap(jax.grad(function))),
    "scan": lambda function: jax.jit(lambda xs: jax.lax.map(function, xs)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("save", ["scalar", "tensor", "list", "tree"])
def test_tracers_cost_one_warning_and_no_retrace(record, warnings_said, transform, save):
    def function(x):
        traces.append(None)
        with otel_ml.phase("forward"):
            y = jnp.sum(x * x)
        if save == "scalar":
            otel_ml.save_scalar("y", y)
        else:
            otel_ml.save_tensor("y", {"tensor": y, "list": [y, y], "tree": {"a": x, "b": (y, x)}}[save])
        return y

    def outcome():
        traces.clear()
        transformed, results = TRANSFORMS[transform](lambda x: function(x)), []
        for number in otel_ml.steps(range(7)):
            if number >= 3:  # None of these steps is due.
                results.append(transformed(jnp.arange(3.0) + number).tolist())
            elif save != "scalar":
                otel_ml.save_tensor("y", np.ones(1))
        return results, len(traces)

    traces = []
    off = outcome()
    with record() as recorded:
        assert outcome() == off
    (warning,) = warnings_said()
    assert "JAX tracer" in warning and "save it outside" in warning
    assert recorded.counts == {"train": 7}


def test_a_traced_function_is_the_same_with_recording_on(record, warnings_said):
    key, constant = jax.random.key(0), jnp.ones(())

    def function(x):
        otel_ml.save_tensor("constants", (key, constant))
        otel_ml.save_scalar("constant", constant)
        otel_ml.save_tensor("x", x)
        return x + 1

    off = str(jax.make_jaxpr(lambda x: function(x))(1.0))
    with record() as recorded, otel_ml.step(), jax.checking_leaks():
        assert str(jax.make_jaxpr(lambda x: function(x))(1.0)) == off
    assert recorded.run.tensor_names() == ["constants/0", "constants/1", "scalar/constant"]
    assert len(warnings_said()) == 1


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_compiling_is_told_from_transforms_that_run_the_function(transform):
    def function(x):
        seen.append((jax_arrays.is_transforming(), jax_arrays.is_compiling()))
        return x.sum()

    seen = []
    TRANSFORMS[transform](function)(jnp.ones(2))
    function(jnp.ones(2))
    assert seen == [(True, transform not in ("grad", "vmap")), (False, False)]


def test_arrays_on_several_devices_with_jax_imported_after_init(tmp_path):
    script = """
        import sys
        import numpy as np
        import otel_ml

        otel_ml.init("run", collections="default")
        otel_ml.save_tensor("early", {"a": np.ones(1), "b": object()})
        otel_ml.save_scalar("early", np.float32(1))
        assert "jax" not in sys.modules

        import jax
        from jax.numpy.linalg import matrix_power
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from otel_ml.tensors.jax_arrays import local_values

        mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
        specs = {"both": ("a", "b"), "rows": ("a",), "copies": ()}
        values = np.arange(16, dtype="float32").reshape(4, 4)
        tree = {k: jax.device_put(values, NamedSharding(mesh, PartitionSpec(*v))) for k, v in specs.items()}
        assert all(sorted(local_values(each)) == list(range(16)) for each in tree.values())
        tree["pmap"] = jax.pmap(lambda x: x)(values)
        heavy = jax.jit(lambda x: x.sum() + 0 * matrix_power(np.eye(500) * x[0, 1], 64).sum())
        for _ in otel_ml.steps(range(3)):
            otel_ml.save_tensor("x", tree)
            otel_ml.save_scalar("total", heavy(tree["both"]))
    """
    result = python(script, tmp_path, XLA_FLAGS="--xla_force_host_platform_device_count=4")
    recorded = Recorded(tmp_path / "run")
    for name in ("both", "rows", "copies", "pmap"):
        assert value(recorded, f"x/{name}", 2).tolist() == np.arange(16).reshape(4, 4).tolist()
        assert recorded.summary(f"x/{name}", 2).count == 16
    assert recorded.values("total") == [120] * 3
    assert "not recorded" not in result.stderr


def test_the_example(tmp_path):
    code = (ROOT / "examples" / "jax_digits.py").read_text()
    printed = python(code, tmp_path, OTEL_ML_OUT_DIR=tmp_path / "run").stdout
    recorded = Recorded(tmp_path / "run")
    assert float(printed.split()[-1].rstrip("%")) > 85
    losses = recorded.values("loss")
    assert len(losses) == 450 and losses[-1] < losses[0] / 5
    assert recorded.run.tensor_names(collection="weights") == ["params/head/weight", "params/hidden/weight"]
    assert recorded.summary("gradient/head/bias").count == 10
    assert recorded.numbers("grad_norm")[:3] == [0, 2, 10]


def test_tracing_a_function_that_marks_a_step_is_no_step(record, warnings_said):
    with record() as recorded:
        marked_inside = jax.jit(otel_ml.step("eval")(lambda x: x + 1))
        for x in otel_ml.steps(range(3)):
            assert marked_inside(x) == x + 1
    assert recorded.counts == {"train": 3} and ["compiled" in each for each in warnings_said()] == [True]
