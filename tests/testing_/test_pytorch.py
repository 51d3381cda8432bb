import pytest
import torch

from otel_ml.testing import capture
from tests.testing_.test_capture import everything


def train(advance=lambda seconds: None, steps=40, workers=0, compiled=False):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model.weight.register_hook(lambda gradient: advance(0.02))
    optimizer.register_step_post_hook(lambda *arguments: advance(0.003))
    forward = torch.compile(model, backend="eager") if compiled else model
    for batch in torch.utils.data.DataLoader(torch.randn(steps * 4, 2), batch_size=4, num_workers=workers):
        optimizer.zero_grad()
        forward(batch).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"compiled": True}], ids=str)
def test_an_unmarked_loop_has_exact_times(options):
    with capture() as captured:
        train(captured.advance, **options)
        steps = captured.steps()
    phases = {"data": 0, "forward": 0, "backward": 0.02, "optimizer": 0.003, "other": 0}
    assert [(step["duration"], step["phases"]) for step in steps] == [(0.023, phases)] * 40
    assert [(span["name"], span["parent_id"]) for span in captured.spans()[:5]] == [
        ("train step", None),
        *((name, 1) for name in ("data", "forward", "backward", "optimizer")),
    ]


def test_it_gives_the_same_bytes_twice():
    def once():
        with capture() as captured:
            train(captured.advance, steps=300)
        return everything(captured)

    assert once() == once()


def test_a_run_that_was_set_aside_has_its_adapter_back(record):
    with record() as recorded:
        train(steps=3)
        with capture() as captured:
            train(steps=5)
        train(steps=4)
    assert (recorded.counts, len(captured.steps())) == ({"train": 7}, 5)
