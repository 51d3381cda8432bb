"""A loop that nobody marked stops on a rule, also from its fast path."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import otel_ml


class Twenty(otel_ml.Rule):
    def on_scalar(self, name, value, step, mode):
        if step == 20:
            self.report(step, "twenty", "It is step 20.")


def train(inputs, updates):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for (batch,) in DataLoader(TensorDataset(inputs), 2):
        optimizer.zero_grad()
        torch.nn.MSELoss()(model(batch), batch[:, :1]).backward()
        optimizer.step()
        updates.append(None)


def test_a_nan_stops_it_within_two_steps(record):
    inputs, updates = torch.ones(400, 4), []
    inputs[2 * 57] = torch.nan
    with record(stop_on="non_finite") as recorded, pytest.raises(otel_ml.RunStopped) as stopped:
        train(inputs, updates)
    assert (stopped.value.finding.step, stopped.value.finding.subject) == (57, "input")
    assert 58 <= len(updates) <= 60 and recorded.counts == {"train": len(updates)}


def test_so_it_does_with_no_loader_and_no_loss_module(record):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with record(stop_on="non_finite") as recorded, pytest.raises(otel_ml.RunStopped):
        for step in range(200):
            optimizer.zero_grad()
            model(torch.full((2, 4), torch.nan if step == 37 else 1.0)).square().mean().backward()
            optimizer.step()
    assert 38 <= recorded.counts["train"] <= 40


def test_any_rule_stops_it_with_no_step_lost(record):
    updates = []
    with record(stop_on="twenty", custom_rules=Twenty) as recorded, pytest.raises(otel_ml.RunStopped):
        train(torch.ones(400, 4), updates)
    assert 20 < len(updates) < 105 and recorded.counts == {"train": len(updates)}
