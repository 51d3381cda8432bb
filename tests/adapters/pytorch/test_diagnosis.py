"""Faults, and what only looks like one, that take a real model to show."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from otel_ml.diagnosis.checking import check


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def train(model, optimizer, steps=110, signal=1.0, updates=True):
    for _ in range(steps):
        x = torch.randn(128, 16)
        optimizer.zero_grad()
        F.mse_loss(model(x), signal * x[:, :4] + torch.randn(128, 4)).backward()
        if updates:
            optimizer.step()


def rules(recorded):
    return [each.rule for each in check(recorded.run).findings]


@pytest.mark.parametrize(
    ("interval", "later"), [(1, [20, 30, 40]), (7, [21, 35, 42]), (10, [20, 30, 40]), (11, [22, 33, 44])]
)
def test_evidence_is_thinned_where_summaries_are_dense(record, model, interval, later):
    with record(save_interval=interval) as recorded:
        train(model, torch.optim.SGD(model.parameters(), 0.1), steps=45)
    assert recorded.run.tensor("Sequential_0.weight").steps() == list(range(0, 45, interval))
    for kind in ("units", "updates"):
        assert [note.step for note in recorded.run.notes(kind)] == [*range(0, 20, interval), *later]


def test_an_optimizer_whose_step_is_never_called(record, model):
    with record() as recorded:
        train(model, torch.optim.SGD(model.parameters(), 0.1), updates=False)
    (finding,) = check(recorded.run).findings
    assert finding.rule == "not_updating" and "step is called" in finding.advice


@pytest.mark.parametrize("interval", [None, 1])
def test_a_layer_that_is_frozen_on_the_way_keeps_a_gradient_and_is_fine(record, model, interval):
    with record(save_interval=interval) as recorded:
        train(model, torch.optim.Adam(model.parameters(), 0.01), steps=5)
        model[0].requires_grad_(False)
        train(model, torch.optim.Adam(model[2].parameters(), 0.01), steps=200)
    assert model[0].weight.grad.any() and rules(recorded) == []


def test_a_model_that_converged_before_the_run_is_not_stuck(record, model):
    train(model, torch.optim.Adam(model.parameters(), 0.01), steps=300)
    with record() as recorded:
        train(model, torch.optim.Adam(model.parameters(), 1e-4), steps=200)
    assert rules(recorded) == []


@pytest.mark.parametrize(
    "initialise", [lambda weight: None, lambda weight: nn.init.normal_(weight, std=0.02)]
)
def test_a_new_model_with_a_flat_loss_is(record, model, initialise):
    for layer in model[::2]:
        initialise(layer.weight)
    with record() as recorded:
        train(model, torch.optim.Adam(model.parameters(), 1e-3), steps=200, signal=0)
    assert rules(recorded) == ["loss_not_decreasing"]
