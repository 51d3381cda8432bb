"""A model that is called inside a component opens no trace of its own."""

import copy
import time

import pytest
import torch
from torch import nn

import otel_ml
from otel_ml import component
from tests.recorded import Recorded, python


@component
class Encoder(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2))


def trees(spans):
    """Each trace, as the parent's name by each span's."""
    names, traces = {span["spanId"]: span["name"] for span in spans}, {}
    for span in spans:
        parent = span.get("parentSpanId")
        traces.setdefault(span["traceId"], []).append((span["name"], parent and names[parent]))
    return [sorted(trace, key=str) for trace in traces.values()]


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(4, 2)).sum().backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("state", ["eval", "trained here", "forgot no_grad"])
def test_each_models_step_nests_under_its_component(record, state):
    first, second = Encoder(), nn.Linear(2, 1)
    with record(trace_interval=2) as recorded:
        optimizer = train(second) if state == "trained here" else None  # noqa: F841
        first.eval(), second.eval()
        for _ in range(6):
            with component("serve"), torch.set_grad_enabled(state == "forgot no_grad"):
                features = first(torch.ones(4, 2))
                with component("head"):
                    second(features)
    served = [("serve", None), ("Encoder", "serve"), ("head", "serve"), ("predict step", "Encoder")]
    served += [("predict step", "head"), *[("forward", "predict step")] * 2]
    assert [tree for tree in trees(recorded.spans) if ("train step", None) not in tree] == [
        sorted(served, key=str)
    ] * 3
    assert recorded.counts["predict"] == 12


def test_a_step_has_its_components_mode(record):
    model = nn.Linear(2, 1)
    with record() as recorded:
        for mode in ("eval", "eval", "predict"):
            train(model.train(), 1)
            with component("model", mode=mode), torch.no_grad():
                model.eval()(torch.ones(4, 2))
    assert recorded.counts == {"train": 3, "eval": 2, "predict": 1}


def test_a_requests_step_does_not_wait_for_the_next_request(application):
    model = Encoder().eval()
    with application.init(), torch.no_grad():
        with application.tracer.start_as_current_span("request"):
            model(torch.ones(4, 2))
        application.tracers.force_flush()
        parents = {
            "request": None,
            "Encoder": "request",
            "predict step 0": "Encoder",
            "forward": "predict step 0",
        }
        assert application.parents("") == parents


def test_a_loader_inside_a_component_opens_no_trace(application):
    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        @component("load")
        def __getitem__(self, index):
            return torch.ones(2)

    model = Encoder().eval()
    with application.init(), torch.no_grad(), component("serve"):
        for batch in torch.utils.data.DataLoader(Numbers(), 2):
            model(batch)
    assert len({span.context.trace_id for span in application.named("")}) == 1
    assert len(application.named("predict step")) == 2


def test_training_is_recorded_as_without_components(record):
    with record() as recorded, component("job"):
        train(Encoder(), 5)
    assert recorded.counts == {"train": 5} and len(recorded.values("loss")) == 5
    assert sum(("train step", None) in tree for tree in trees(recorded.spans)) == 5


def test_a_compiled_function_stays_one_graph(record):
    stage = component("stage")(lambda value: value.sin())

    def pipeline(value):
        with component("block"):
            return Encoder.forward(model, stage(value))

    model, compiled = Encoder(), torch.compile(pipeline, backend="eager", fullgraph=True)
    with record(), component("serve"):
        assert torch.equal(compiled(torch.ones(2)), model.forward(torch.ones(2).sin()))
    assert list(otel_ml.stats()) == ["serve"]


def test_a_marked_module_is_still_a_part_of_its_model(record):
    model = nn.Sequential(component("encoder")(nn.Linear(2, 2)), nn.Linear(2, 1))
    before = model[0].weight.clone()
    with record() as recorded:
        train(model)
        compiled = torch.compile(lambda value: model(value), backend="eager", fullgraph=True)
        assert torch.equal(compiled(torch.ones(2)), copy.deepcopy(model)(torch.ones(2)))
    assert list(model.state_dict()) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert not torch.equal(model[0].weight, before) and recorded.counts["train"] == 3
    assert otel_ml.stats()["encoder"]["count"] == 4


def test_an_idle_service_is_not_stalled(record, warnings_said):
    model = Encoder().eval()
    with record(stall_timeout=0.2) as recorded, torch.no_grad():
        for _ in range(30):
            model(torch.ones(4, 2))
        time.sleep(1.5)
    assert not warnings_said() and not list(recorded.run.notes("stall"))


def test_keras_and_tensorflow(tmp_path):
    script = """
        import keras, numpy as np, tensorflow as tf
        import otel_ml

        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        otel_ml.init("run", trace_interval=2)
        for _ in range(4):
            with otel_ml.component("serve"):
                model.predict(np.ones((4, 2)), batch_size=2, verbose=0)
                model.predict_on_batch(np.ones((4, 2)))
                model(np.ones((4, 2)))
        otel_ml.shutdown()
        otel_ml.init("graphs")

        @otel_ml.component
        def clip(value):
            return value if value > 0 else 0.0

        class Doubler(tf.Module):
            @otel_ml.component
            @tf.function(input_signature=[tf.TensorSpec([])])
            def predict(self, value):
                return 2 * clip(value)

        doubler = Doubler()
        assert (doubler.predict(3.0), doubler.predict(-3.0)) == (6, 0)
        assert otel_ml.stats()["Doubler.predict"]["count"] == 2
    """
    assert "AutoGraph" not in python(script, tmp_path).stderr
    found = trees(Recorded(tmp_path / "run").spans)
    assert len(found) == 2 and all(tree.count(("predict step", "serve")) >= 2 for tree in found)
