"""Faults, and what only looks like one, that take a real model to show."""

import copy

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


@pytest.mark.parametrize("slip", ["no backward", "detached", "cleared", "zeroed"])
def test_an_optimizer_that_no_gradient_reaches(record, model, slip):
    with record() as recorded:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(110):
            output = model(x := torch.randn(128, 16))
            loss = F.mse_loss(output.detach().requires_grad_() if slip == "detached" else output, x[:, :4])
            if slip != "no backward":
                loss.backward()
            if slip in ("cleared", "zeroed"):
                optimizer.zero_grad(set_to_none=slip == "cleared")
            optimizer.step()
    (finding,) = check(recorded.run).findings
    assert finding.rule == "not_updating" and finding.step <= 2 and "no gradient reached" in finding.evidence


@pytest.mark.parametrize(("zeroes", "rate"), [(False, 0.05), (True, 50)])
def test_gradients_that_are_never_zeroed_are_told_from_a_high_rate(record, model, zeroes, rate):
    with record() as recorded:
        optimizer = torch.optim.SGD(model.parameters(), rate / 10, momentum=0.9)
        for _ in range(210):
            optimizer.zero_grad() if zeroes else None
            F.mse_loss(model(x := torch.randn(128, 16)), x[:, :4]).backward()
            optimizer.step()
    assert ("zeroed" in check(recorded.run).findings[0].advice) is not zeroes


def test_overfitting_stands_though_the_best_weights_are_loaded_and_tested(record, model):
    x, y = torch.randn(512, 16), torch.randn(512, 4)
    y += x[:, :4]

    @torch.no_grad()
    def validate():
        return sum(F.mse_loss(model(x[at : at + 128]), y[at : at + 128]).item() for at in (128, 256, 384))

    with record() as recorded:
        optimizer, rounds = torch.optim.Adam(model.parameters(), 0.01), []
        for _ in range(20):
            for _ in range(5):
                optimizer.zero_grad()
                F.mse_loss(model(x[:128]), y[:128]).backward()
                optimizer.step()
            rounds.append((validate(), copy.deepcopy(model.state_dict())))
        model.load_state_dict(min(rounds, key=lambda each: each[0])[1])
        for _ in range(10):
            validate()
    assert rules(recorded) == ["overfit"]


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


@pytest.mark.parametrize(("observations", "is_an_agent"), [(1, True), (64, False)])
def test_only_an_agents_loss_may_rise_and_leap(record, model, observations, is_an_agent):
    optimizer, states = torch.optim.Adam(model.parameters(), 1e-3), torch.randn(256, 16)
    with record() as recorded:
        for step in range(250):
            with torch.no_grad():
                model(states[:observations]).argmax()
            optimizer.zero_grad()
            target = torch.full((64, 4), 1.0 + 3 * (step // 60) + 20 * (step == 150))
            F.mse_loss(model(states[torch.randint(256, (64,))]), target).backward()
            optimizer.step()
    live = list(recorded.run.notes("finding"))
    assert (rules(recorded) == [], live == []) == (is_an_agent, is_an_agent)


def test_gentle_fine_tuning_is_not_too_slow(record, model):
    train(model, torch.optim.Adam(model.parameters(), 0.01), steps=300)
    with record() as recorded:
        train(model, torch.optim.Adam(model.parameters(), 1e-6))
    assert rules(recorded) == []


@pytest.mark.parametrize(("steps_before", "expected"), [(0, ["not_updating"]), (300, [])])
def test_layers_that_no_optimizer_holds_are_a_backbone_if_trained(record, model, steps_before, expected):
    train(model, torch.optim.Adam(model.parameters(), 0.02), steps=steps_before)
    model[2] = nn.Linear(32, 4)
    with record() as recorded:
        train(model, torch.optim.Adam(model[2].parameters(), 0.01))
    assert rules(recorded) == expected


@pytest.mark.parametrize(("training", "expected"), [(True, ["not_updating"]), (False, [])])
def test_a_model_that_no_optimizer_holds_only_serves_if_it_rests(record, model, training, expected):
    judge = nn.Linear(4, 4).train(training)
    with record() as recorded:
        train(lambda x: judge(model(x)), torch.optim.Adam(model.parameters(), 0.01))
    assert rules(recorded) == expected


def test_one_groups_tiny_learning_rate_is_named(record, model):
    groups = [{"params": model[2].parameters()}, {"params": model[0].parameters(), "lr": 1e-8}]
    with record() as recorded:
        train(model, torch.optim.Adam(groups, 0.01))
    (finding,) = check(recorded.run).findings
    assert (finding.rule, finding.subject) == ("update_ratio", "Sequential_0.weight")
    assert "group's learning rate is 1.0e-08" in finding.advice


@pytest.mark.parametrize(("deviation", "expected"), [(0.1, []), (10, ["exploding_gradients"])])
def test_huge_gradients_are_the_weights_fault_or_only_the_datas_units(record, model, deviation, expected):
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=deviation)
    x, optimizer = 30 * torch.randn(64, 16), torch.optim.Adam(model.parameters(), 1e-3)
    with record() as recorded:
        for _ in range(20):
            optimizer.zero_grad()
            F.mse_loss(model(x), x[:, :4], reduction="sum").backward()
            optimizer.step()
    assert recorded.run.scalars("grad_norm")[1][0] > 1e5 and rules(recorded) == expected


@pytest.mark.parametrize("at", [2, 7])
def test_an_infinite_input_that_a_tanh_absorbs_is_blamed_on_the_input(record, model, at):
    model[1] = nn.Tanh()
    optimizer = torch.optim.Adam(model.parameters())
    with record() as recorded:
        for step in range(10):
            x = torch.randn(8, 16)
            x[3, 5] = torch.inf if step == at else 0
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert [each.headline for each in check(recorded.run).findings] == [
        f"non_finite at train step {at}: input"
    ]


def test_a_bad_gradient_on_the_very_last_step(record, model):
    optimizer = torch.optim.Adam(model.parameters())
    with record() as recorded:
        train(model, optimizer, steps=17)
        model[2].bias.register_hook(lambda gradient: gradient / 0)
        train(model, optimizer, steps=1)
    (finding,) = check(recorded.run).findings
    assert finding.headline == "non_finite at train step 17: gradient/Sequential_2.bias"
