"""`torch.compile` and the other tracers see the same program with us as without."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

import otel_ml
from tests.adapters.pytorch.nets import PARAMETERS, Net, data, setup, train
from tests.recorded import Recorded, python


def compiling(what):
    """Train for four steps, and return what the compiler did and the losses."""
    torch._dynamo.reset()
    counters.clear()
    backend = CompileCounter()
    model, optimizer, criterion = setup(torch.optim.Adam)
    call, update = model, optimizer.step
    if what == "model":
        call = torch.compile(model, backend=backend, fullgraph=True)
    elif what == "in place":
        model.compile(backend=backend, fullgraph=True)
    elif what == "optimizer":
        update = torch.compile(lambda: optimizer.step(), backend=backend)

    def step(x, y):
        optimizer.zero_grad()
        loss = criterion(call(x), y)
        loss.backward()
        update()
        return loss

    step = torch.compile(step, backend=backend) if what == "step" else step
    losses = [step(*data()).item() for _ in range(4)]
    return (backend.frame_count, backend.op_count, sum(counters["graph_break"].values())), losses


@pytest.mark.parametrize("settings", [{}, {"collections": "all", "save_interval": 1}])
@pytest.mark.parametrize("what", ["model", "in place", "optimizer", "step"])
def test_no_graph_break_or_recompile_is_added(record, warnings_said, what, settings):
    off = compiling(what)
    with record(**settings) as recorded:
        assert compiling(what) == off
    assert recorded.counts == {"train": 4}
    assert recorded.values("loss") == off[1]
    assert {*PARAMETERS, "gradient/Net_fc1.weight"} <= set(recorded.run.tensor_names())
    assert len(warnings_said()) == (what == "step" or (bool(settings) and what != "optimizer"))


def test_attaching_and_detaching_around_a_compiled_model_recompiles_nothing(record):
    for compiled_first in (True, False):
        torch._dynamo.reset()
        backend, (model, optimizer, criterion) = CompileCounter(), setup()
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        if compiled_first:
            train(compiled, optimizer, criterion, [data()])
        with record() as recorded:
            train(compiled, optimizer, criterion, [data()] * 2)
        train(compiled, optimizer, criterion, [data()])
        assert (backend.frame_count, recorded.counts) == (1, {"train": 2})


def test_many_modules_with_graph_breaks_do_not_hit_the_recompile_limit(tmp_path):
    body = "x = x + {0}\n  graph_break()\n  return x * self.bias"
    source = "\n".join(
        f"class Layer{n}(nn.Linear):\n def forward(self, x):\n  {body.format(n)}" for n in range(12)
    )
    script = f"""
        import torch
        from torch import nn
        from torch._dynamo import graph_break
        from torch._dynamo.testing import CompileCounter
        exec({source!r})
        backend = CompileCounter()
        layers = [globals()[f"Layer{{n}}"](2, 2) for n in range(12)]
        model = torch.compile(nn.Sequential(*layers), backend=backend)
        for _ in range(3):
            model(torch.ones(1, 2)).sum().backward()
        print(backend.frame_count)
    """
    on = python(script, tmp_path, OTEL_ML_ENABLED="true", OTEL_ML_OUT_DIR="run")
    assert on.stdout == python(script, tmp_path).stdout == "24\n"
    assert Recorded(tmp_path / "run").counts == {"train": 3}


def test_our_own_calls_are_invisible_inside_a_compiled_function(record):
    def function(x):
        with otel_ml.phase("inner"):
            otel_ml.save_scalar("sum", x.sum())
            otel_ml.save_tensor("x", x)
            return x + 1

    torch._dynamo.reset()
    with record(), otel_ml.step():
        assert torch.compile(function, backend="eager", fullgraph=True)(torch.ones(1)) == 2


@pytest.mark.parametrize("strict", [False, True])
def test_export_works_and_is_no_step(record, strict):
    with record() as recorded:
        program = torch.export.export(Net(), (data()[0],), strict=strict)
        torch.fx.symbolic_trace(Net())
    assert program.module()(data()[0]).shape == (8, 3)
    assert not recorded.folder.exists()


def test_per_sample_gradients_under_vmap(record):
    with record(collections="all") as recorded:
        model, optimizer, criterion = setup()

        def loss(parameters, x, y):
            return criterion(torch.func.functional_call(model, parameters, (x,)), y)

        for _ in range(3):
            parameters = {name: each.detach() for name, each in model.named_parameters()}
            gradients = torch.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, *data())
            for name, parameter in model.named_parameters():
                parameter.grad = gradients[name].mean(0)
            optimizer.step()
    assert recorded.counts == {"train": 3}
    assert recorded.summary("gradient/Net_fc1.weight", 2) == otel_ml.summarize(model.fc1.weight.grad)


def test_the_transformer_keeps_its_fast_path(record):
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.ones(1, 2, 8)
    with torch.no_grad():
        off = layer(x)
        with record(collections="all") as recorded:
            assert torch.equal(layer(x), off)
    assert "linear1_output_0" not in recorded.run.tensor_names()
