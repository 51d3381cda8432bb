"""Loops that peek, skip, clear their gradients, or hide their model; and batches of odd shapes."""

import copy
import gc
import random
from collections.abc import Mapping

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

from otel_ml.testing import capture
from tests.adapters.pytorch.nets import PARAMETERS, data, evaluate, gradient_norm, loader, setup, train


def test_gradients_that_are_cleared_unused_are_no_part_of_the_next_update(record):
    def main():
        model, optimizer, criterion = setup()
        for _ in range(3):
            optimizer.zero_grad()
            total = 0
            for index, (x, y) in enumerate(loader(5), 1):
                (loss := criterion(model(x), y)).backward()
                total += loss.item()
                if index % 2 == 0:
                    optimizer.step()
                    model.zero_grad()
                    sums.append(total)
                    total = 0

    sums = []
    with record() as recorded:
        main()
    assert recorded.values("loss") == sums
    assert recorded.values("batch_size") == [16] * 6


@pytest.mark.parametrize("clear_first", [False, True])
def test_a_batch_that_is_skipped_after_its_backward_pass_spoils_nothing(record, clear_first):
    losses = []
    with record() as recorded:
        model, optimizer, criterion = setup()
        for index, (x, y) in enumerate(loader(5)):
            optimizer.zero_grad() if clear_first else None
            loss = criterion(model(x), y) * (float("nan") if index == 2 else 1)
            optimizer.zero_grad() if not clear_first else None
            loss.backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                optimizer.step()
                losses.append(loss.item())
    assert recorded.values("loss") == losses
    assert recorded.values("batch_size") == [8] * 4


def test_updates_by_hand_after_an_optimizers_are_kept_though_gradients_are_cleared(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        train(model, optimizer, criterion, loader(2))
        for x, y in loader(5):
            criterion(model(x), y).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
            optimizer.zero_grad()
    assert recorded.counts == {"train": 7}


def test_validation_that_forgot_both_eval_and_no_grad(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        (x, y), losses = data(5), []
        for _ in range(4):
            train(model, optimizer, criterion, [data(20)])
            losses.append(criterion(model(x), y).item())
    assert recorded.values("batch_size") == [20] * 4
    assert recorded.values("loss", "eval") == losses


def test_validation_with_no_labels_is_known_by_the_training_that_follows(record):
    with record() as recorded:
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            train(model.train(), optimizer, mse_loss, [(x, x) for x in data(16)[0].split(8)])
            with torch.no_grad():
                for x in DataLoader(data()[0], 4):
                    mse_loss(model.eval()(x), x)
    assert recorded.counts == {"train": 6, "eval": 6}


def test_evaluation_of_a_model_that_is_never_seen_to_run():
    with capture() as captured:
        weight = torch.zeros(4, 3, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(2):
            train(lambda x: x @ weight, optimizer, cross_entropy, loader(2))
            with torch.no_grad():
                for _ in loader(3):
                    captured.advance(1)
    assert [step["duration"] for step in captured.steps() + captured.steps("eval")] == [0] * 4 + [1] * 6


def test_a_look_at_a_batch_before_training_is_no_part_of_the_first_step():
    with capture() as captured:
        made = setup()
        next(iter(loader(1, size=3)))
        captured.advance(1)
        train(*made, loader(2))
    assert [step["start"] for step in captured.steps()] == [1, 1]
    assert captured.scalars()["batch_size"] == {0: 8, 1: 8}


def test_an_attack_in_evaluation_mode_is_part_of_its_train_step(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for x, y in loader(4):
            x.requires_grad_()
            (slope,) = torch.autograd.grad(criterion(model.eval()(x), y), x)
            train(model.train(), optimizer, criterion, [(x + 0.1 * slope.sign(), y)])
    assert recorded.counts == {"train": 4}


def test_parametrizations_targets_and_slices_leave_the_models_names_alone(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        target = copy.deepcopy(model)
        extra = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), nn.Linear(3, 3))
        for x, y in loader(2):
            with torch.no_grad():
                target(x)
            out = model(x)
            (criterion(extra(out) + extra[:1](out), y) + extra[0].weight.sum()).backward()
            optimizer.step()
    assert recorded.counts == {"train": 2}
    gradients = recorded.run.tensor_names(collection="gradients")
    assert gradients[:4] == [f"gradient/{name}" for name in PARAMETERS]
    assert {name.split("_")[0] for name in gradients[4:]} == {"gradient/Sequential"}


def test_on_a_summarised_step_the_norm_is_of_all_gradients_whatever_was_clipped(record):
    with record() as recorded:
        model, optimizer, _ = setup()
        model(data()[0]).sum().backward()
        norm = gradient_norm(model)
        nn.utils.clip_grad_norm_(model.fc1.parameters(), 0.1)
        optimizer.step()
    assert recorded.values("grad_norm") == approx([norm])


SEQUENCES = [torch.ones(9 - index, 4) for index in range(5)]


class Anything(nn.Linear):
    def forward(self, *batch):
        return self.weight.sum()


@pytest.mark.parametrize(
    "collate",
    [
        pad_sequence,
        lambda samples: (pad_sequence(samples), torch.zeros(len(samples))),
        lambda samples: (pack_sequence(samples),),
        lambda samples: (tuple(each[:1].expand(2, 4) for each in samples), "targets"),
        lambda samples: {"tokens": pad_sequence(samples, batch_first=True)},
    ],
    ids=["time first", "with labels", "packed", "not stacked", "dict"],
)
def test_the_batch_size_is_found_in_any_layout(record, collate):
    with record() as recorded:
        model = Anything(1, 1)
        for batch in DataLoader(SEQUENCES, 3, collate_fn=collate):
            model(batch).backward()
    assert recorded.values("batch_size") == [3, 2]


def test_batches_from_two_loaders_add_up(record):
    with record() as recorded:
        model, optimizer, _ = setup()
        for (a, _), (b, _) in zip(loader(2, size=3), loader(2, size=7), strict=True):
            model(torch.cat([a, b])).sum().backward()
            optimizer.step()
    assert recorded.values("batch_size") == [10, 10]


class Lazy(Mapping):
    """Augments each time that it is read."""

    def __getitem__(self, key):
        return torch.full((2, 4), random.random())

    def __iter__(self):
        return iter(["x", "labels"])

    def __len__(self):
        return 2


def test_a_lazy_batch_is_never_read(record):
    state = random.getstate()
    with record(collections="all") as recorded:
        model = Anything(1, 1)
        for batch in DataLoader(range(2), collate_fn=lambda _: Lazy()):
            model(batch).backward()
    assert recorded.counts == {"train": 2}
    assert random.getstate() == state


def slope(x: torch.Tensor):
    return torch.autograd.grad([(x * x).sum()], [x])[0]


@pytest.mark.filterwarnings("ignore")
def test_functions_that_we_wrap_can_still_be_scripted(record):
    with record():
        assert torch.jit._script.script(slope)(torch.ones(1, requires_grad=True)) == 2


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_scripted_model_is_recorded_like_any_other(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        model, criterion = map(torch.jit._script.script, (model, criterion))
        losses = train(model, optimizer, criterion, loader(3)), evaluate(model, criterion, loader(2))
    assert (recorded.values("loss"), recorded.values("loss", "eval")) == losses
    assert recorded.run.tensor_names(collection="gradients") == [f"gradient/{name}" for name in PARAMETERS]


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_trial_of_the_model_on_a_batch_is_no_part_of_the_first_step(record, is_kept):
    with record() as recorded:
        model, optimizer, criterion = setup()
        batches = iter(loader(3))
        model(next(batches)[0])
        batches = batches if is_kept else None
        train(model, optimizer, criterion, loader(3))
    assert recorded.values("batch_size") == [8] * 3 and recorded.counts == {"train": 3, "eval": 1}


def test_a_batch_that_is_skipped_after_its_loss_is_not_counted(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for index, (x, y) in enumerate(loader(40)):
            optimizer.zero_grad()
            loss = criterion(model(x), y)
            if index not in (0, 3, 30):
                loss.backward()
                optimizer.step()
    assert recorded.values("batch_size") == [8] * 37 and recorded.counts == {"train": 37}


def test_prediction_that_shares_its_code_with_evaluation(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        train(model, optimizer, criterion, loader(2))
        with torch.no_grad():
            for x, y in loader(2):
                criterion(model.forward(x), y)
            for _ in range(3):
                model.forward(data()[0])
    assert recorded.counts == {"train": 2, "eval": 2, "predict": 3}


def test_micro_batches_left_over_from_training_in_evaluation_mode_are_no_evaluation(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for index, (x, y) in enumerate(loader(5)):
            criterion(model.eval()(x), y).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert recorded.counts == {"train": 2}


@pytest.mark.parametrize("optimises_input", [False, True])
def test_an_input_that_needs_a_gradient_in_evaluation_mode_may_still_be_training(record, optimises_input):
    with record() as recorded:
        (model, optimizer, criterion), (x, y) = setup(), data()
        losses = train(model, optimizer, criterion, [(x.requires_grad_(not optimises_input), y)] * 2)
        optimizer = torch.optim.SGD([x.requires_grad_()], 0.1) if optimises_input else optimizer
        losses += train(model.eval(), optimizer, criterion, [(x, y)] * 3)
    assert recorded.values("loss") == losses


class Recurrent(nn.Module):
    def __init__(self, swaps):
        super().__init__()
        self.swaps, self.layer = swaps, nn.TransformerEncoderLayer(4, 1, 4)

    def forward(self, x):
        return self.layer(x.transpose(0, 1) if self.swaps else x)


@pytest.mark.parametrize(("swaps", "size"), [(False, 3), (True, 5)])
def test_the_batch_is_the_axis_that_the_layers_take_for_it(record, swaps, size):
    with record() as recorded:
        model = Recurrent(swaps)
        for _ in range(3):
            model(torch.ones(5, 3, 4)).sum().backward()
    assert recorded.values("batch_size") == [size] * 3


@pytest.mark.parametrize("trains_by", ["forward", "__call__"])
@pytest.mark.parametrize("tests_by", ["forward", "__call__"])
def test_a_model_is_the_same_whether_it_is_called_or_its_forward_is(record, trains_by, tests_by):
    with record() as recorded:
        (model, optimizer, criterion), (x, y) = setup(), data()
        tested = []
        for _ in range(3):
            train(getattr(model, trains_by), optimizer, criterion, [(x[:8], y[:8])] * 2)
            tested.append(criterion(getattr(model, tests_by)(x[:3]), y[:3]).item())
    assert recorded.values("batch_size") == [8] * 6
    assert recorded.values("loss", "eval") == tested


@pytest.fixture
def no_earlier_optimizer(monkeypatch):
    """Those of other tests would count as made before the run."""
    monkeypatch.setattr("otel_ml.adapters.pytorch.private.was_built", lambda kind: False)


def attack(model, criterion):
    for index, (x, y) in enumerate(loader(4)):
        scores = model(x.requires_grad_())
        if index != 1:
            criterion(scores, y).backward()
            model(x + x.grad.sign())


def saliency(model, criterion):
    for x in data()[0][:4]:
        model(x[None].requires_grad_())[0, 0].backward()


def class_activations(model, criterion):
    for x in data()[0][:4]:
        score = model(x[None])[0, 0]
        model.zero_grad()
        score.backward()


@pytest.mark.usefixtures("no_earlier_optimizer")
@pytest.mark.parametrize("trained", [0, 3])
@pytest.mark.parametrize(
    ("look", "mode"), [(attack, "eval"), (saliency, "predict"), (class_activations, "predict")]
)
def test_gradients_of_a_model_that_nothing_trains_make_no_train_steps(record, look, mode, trained):
    with record() as recorded:
        model, optimizer, criterion = setup()
        if trained:
            train(model, optimizer, criterion, loader(trained))
        del optimizer
        gc.collect()
        look(model.eval(), criterion)
    assert recorded.counts == {mode: 4} | ({"train": trained} if trained else {})
    assert "loss" not in recorded.run.scalar_names("predict")


@pytest.mark.usefixtures("no_earlier_optimizer")
@pytest.mark.parametrize("steps", [1, 3])
def test_updates_by_hand_in_evaluation_mode_are_training(record, steps):
    with record() as recorded:
        model, optimizer, criterion = setup()
        del optimizer
        gc.collect()
        for x, y in loader(steps):
            criterion(model.eval()(x), y).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
    assert recorded.counts == {"train": steps}


@pytest.mark.parametrize("predictions", [0, 3])
def test_the_calls_that_one_loss_compares_are_one_step_in_evaluation_too(record, predictions):
    with record() as recorded:
        (model, optimizer, _), x, criterion = setup(), data()[0], nn.TripletMarginLoss()
        tested = []
        for _ in range(2):
            model.train()
            for _ in range(2):
                criterion(*map(model, x[:6].chunk(3))).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                tested += [criterion(*map(model, x[:3].chunk(3))).item() for _ in range(2)]
        with torch.no_grad():
            for _ in range(predictions):
                model(x)
    assert recorded.counts == {"train": 4, "eval": 4} | ({"predict": 3} if predictions else {})
    assert recorded.values("loss", "eval") == tested
    assert recorded.values("batch_size", "eval") == [1] * 4
