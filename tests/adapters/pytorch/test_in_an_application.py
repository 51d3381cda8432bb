"""A loop that nobody marked: the application's spans inside it, its heartbeat, and its tokens."""

import pytest
import torch
from opentelemetry import trace
from torch.utils.data import DataLoader

from otel_ml.recording import active


class Samples:
    def __init__(self, count, on_read):
        self.count, self.on_read = count, on_read

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.on_read(index)
        return torch.ones(2), torch.ones(1)


def parts():
    model = torch.nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.MSELoss()


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_spans_in_the_loader_and_the_body_nest_under_their_step(application, micro_batches):
    span = application.tracer.start_as_current_span
    with application.init(), span("job") as job:
        model, optimizer, loss = parts()
        loader = DataLoader(Samples(4, lambda index: application.tracer.start_span(f"read {index}").end()))
        for index, (x, y) in enumerate(loader):
            with span(f"work {index}"):
                loss(model(x), y).backward()
            if (index + 1) % micro_batches == 0:
                optimizer.step()
                optimizer.zero_grad()
        trace.get_current_span().set_attribute("done", True)
        with torch.no_grad():
            for index, (x, y) in enumerate(DataLoader(Samples(2, id))):
                with span(f"score {index}"):
                    loss(model.eval()(x), y)
        with span("afterwards"):
            pass
    assert application.parents("read", "work", "score", "afterwards") == {
        **{f"{name} {n}": f"train step {n // micro_batches}" for name in ("read", "work") for n in range(4)},
        **{f"score {n}": f"eval step {n}" for n in range(2)},
        "afterwards": "job",
    }
    steps = application.named("train step", "eval step")
    assert len({each.context.trace_id for each in steps}) == len(steps) == 4 // micro_batches + 2
    assert all(each.links[0].context == job.context and "ml.loss" in each.attributes for each in steps)
    assert job.attributes["done"] and trace.get_current_span() is trace.INVALID_SPAN


def test_with_no_loader_a_step_holds_what_lies_between_its_model_and_its_update(application):
    with application.init():
        model, optimizer, _ = parts()
        for number in range(3):
            output = model(torch.ones(2))
            application.tracer.start_span(f"inside {number}").end()
            output.sum().backward()
            optimizer.step()
        application.tracer.start_span("afterwards").end()
    inside = {f"inside {number}": f"train step {number}" for number in range(3)}
    assert application.parents("inside", "afterwards") == {**inside, "afterwards": None}
    assert trace.get_current_span() is trace.INVALID_SPAN


def test_the_heartbeat_knows_each_phase(record, tmp_path):
    seen = []

    def look(*anything):
        seen.append(active.run.activity().phase)

    class Saved:
        def __reduce__(self):
            return look() or (int, ())

    with record():
        model, optimizer, loss = parts()
        model.register_forward_hook(look)
        model.weight.register_hook(look)
        optimizer.register_step_pre_hook(look)
        for x, y in DataLoader(Samples(2, look)):
            loss(model(x), y).backward()
            optimizer.step()
            look()
            torch.save(Saved(), tmp_path / "checkpoint")
    assert seen == ["data", "forward", "backward", "optimizer", "other", "checkpoint"] * 2


def test_tokens_are_the_ids_that_a_model_with_an_embedding_is_given(record):
    with record() as recorded:
        model = torch.nn.Sequential(torch.nn.Embedding(9, 2), torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            for length in (5, 7):
                model(torch.ones(4, length, dtype=torch.long)).sum().backward()
            optimizer.step()
    assert recorded.values("tokens") == [48] * 3 and recorded.points("ml.tokens")[-1]["asInt"] == "144"
