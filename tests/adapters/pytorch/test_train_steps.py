"""A train step is one update with all its micro-batches, however the loop is written."""

import copy
import time

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.data import DataLoader

import otel_ml
from otel_ml.testing import capture
from tests.adapters.pytorch.nets import Net, data, gradient_norm, loader, setup, train
from tests.recorded import Recorded, python

NAP = 0.03


def test_a_plain_loop_has_every_phase_and_scalar(record, tmp_path):
    with record(hyperparameters={"lr": "mine", "depth": 2}) as recorded:
        model, optimizer, criterion = setup(momentum=0.9)
        losses = train(model, optimizer, criterion, loader(4))
        torch.save(model.state_dict(), tmp_path / "model.pt")
    assert recorded.values("loss") == losses
    assert recorded.values("learning_rate") == [0.1] * 4
    assert recorded.values("batch_size") == [8] * 4
    phases = recorded.phases()
    assert all((phases[name] > 0).all() for name in ("data", "forward", "backward", "optimizer", "other"))
    assert (phases["checkpoint"] > 0).tolist() == [False, False, False, True]
    assert sum(column.clip(0) for column in phases.values()) == approx(recorded.durations())
    wanted = {"optimizer": "SGD", "momentum": 0.9, "lr": "mine", "depth": 2}
    assert recorded.run.hyperparameters.items() >= wanted.items()


@pytest.mark.parametrize("batches", [lambda: loader(5), lambda: [data()] * 5], ids=["loader", "list"])
def test_no_time_goes_missing_between_steps(batches):
    with capture() as captured:
        model, optimizer, criterion = setup()
        for batch in batches():
            train(model, optimizer, criterion, [batch])
            captured.advance(1)
    steps = captured.steps()
    assert [step["start"] for step in steps[1:]] == [step["start"] + step["duration"] for step in steps[:-1]]
    assert steps[0]["start"] == 0
    assert sum(step["phases"]["other"] for step in steps) == steps[-1]["start"] + steps[-1]["duration"] >= 4


def test_without_a_loader_data_is_absent_and_the_batch_is_the_input(record):
    with record() as recorded:
        train(*setup(), [data(6)] * 3)
    assert "data" not in recorded.phases()
    assert recorded.values("batch_size") == [6] * 3


@pytest.mark.parametrize("made_first", [False, True], ids=["optimizer after init", "optimizer before init"])
@pytest.mark.parametrize("batches", [lambda: loader(10), lambda: list(loader(10))], ids=["loader", "list"])
def test_accumulation_with_a_short_last_group(record, batches, made_first):
    made = setup() if made_first else None
    sums, norms, total = [], [], 0
    with record(save_interval=1) as recorded:
        model, optimizer, criterion = made or setup()
        for index, (x, y) in enumerate(batches(), 1):
            loss = criterion(model(x), y) / 4
            loss.backward()
            total += loss.item()
            if index % 4 == 0 or index == 10:
                sums.append(total)
                norms.append(gradient_norm(model))
                optimizer.step()
                optimizer.zero_grad()
                total = 0
    assert recorded.counts == {"train": 3}
    assert recorded.values("loss") == sums
    assert recorded.values("batch_size") == [32, 32, 16]
    assert recorded.values("grad_norm") == approx(norms)


def test_micro_batches_that_no_update_follows_are_no_step(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for index, (x, y) in enumerate(loader(10), 1):
            criterion(model(x), y).backward()
            if index % 4 == 0:
                optimizer.step()
    assert recorded.counts == {"train": 2}


def test_losses_summed_over_a_whole_loader_make_one_step(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for _ in range(3):
            sum(criterion(model(x), y) for x, y in loader(4)).backward()
            optimizer.step()
    assert recorded.counts == {"train": 3}
    assert recorded.values("batch_size") == [32] * 3


@pytest.mark.parametrize("clip", ["norm", "value", "by hand"])
def test_gradients_are_taken_before_clipping(record, clip):
    norms = []
    with record() as recorded:
        model, optimizer, criterion = setup()
        for x, y in loader(5):
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            norms.append(gradient_norm(model))
            first = model.fc1.weight.grad.clone() if len(norms) == 1 else first  # noqa: F821
            if clip == "norm":
                nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            elif clip == "value":
                nn.utils.clip_grad_value_(model.parameters(), 1e-4)
            else:
                model.fc1.weight.grad.data.clamp_(-1e-4, 1e-4)
            optimizer.step()
    assert recorded.summary("gradient/Net_fc1.weight") == otel_ml.summarize(first)
    steps = [0, 1, 2, 3, 4] if clip == "norm" else [0, 2]
    assert recorded.numbers("grad_norm") == steps
    assert recorded.values("grad_norm") == approx([norms[step] for step in steps])


@pytest.mark.parametrize("clip", [None, "unscaled", "scaled"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_is_seen_through_and_its_skipped_update_is_a_step(record, warnings_said, fused, clip):
    losses, norms = [], []
    with record(save_interval=1) as recorded:
        model, optimizer, criterion = setup(torch.optim.Adam, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=3000.0)
        for index, (x, y) in enumerate(loader(4)):
            optimizer.zero_grad()
            overflow = model.fc1.weight.register_hook(lambda g, index=index: g / 0 if index == 1 else g)
            loss = criterion(model(x), y)
            scaler.scale(loss).backward()
            overflow.remove()
            losses.append(loss.item())
            norms.append(gradient_norm(model) / scaler.get_scale())
            if clip == "unscaled":
                scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            scaler.step(optimizer)
            scaler.update()
    assert recorded.values("loss") == losses
    assert (
        recorded.numbers("grad_norm")
        == recorded.run.tensor("gradient/Net_fc1.bias").steps("train")
        == [0, 2, 3]
    )
    assert recorded.values("grad_norm") == approx([norms[0], *norms[2:]], rel=1e-5)
    assert recorded.summary("gradient/Net_fc2.bias", 2).l2 < norms[2]
    assert [span["ml.step"] for span in recorded.spans if span.get("ml.step.skipped")] == [1]
    assert "ml.non_finite" not in recorded.metric_names
    assert not warnings_said()


def test_a_loss_divided_after_scaling_is_unscaled_too(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        scaler, (x, y) = torch.amp.GradScaler("cpu"), data()
        for _ in range(2):
            (scaler.scale(loss := criterion(model(x), y)) / 2).backward()
        scaler.step(optimizer)
    assert recorded.values("loss") == [loss.item()]


@pytest.mark.parametrize("critic_steps", [1, 3])
@pytest.mark.parametrize("batches", [lambda: loader(6), lambda: [data()] * 6], ids=["loader", "list"])
def test_optimizers_that_take_turns_share_a_step(record, batches, critic_steps):
    losses, critic_gradients = [], []
    with record(save_interval=1) as recorded:
        maker, critic = nn.Sequential(nn.Linear(2, 4)), nn.Sequential(nn.Linear(4, 1))
        for_maker, for_critic = (torch.optim.SGD(net.parameters(), 0.01) for net in (maker, critic))
        for index, (real, _) in enumerate(batches(), 1):
            for_critic.zero_grad()
            with torch.no_grad():
                fake = maker(torch.randn(8, 2))
            (first := -critic(real).mean()).backward()
            (second := critic(fake).mean()).backward()
            critic_gradients.append(otel_ml.summarize(critic[0].weight.grad))
            for_critic.step()
            losses.append(first.item() + second.item())
            if index % critic_steps == 0:
                for_maker.zero_grad()
                (third := -critic(maker(torch.randn(8, 2))).mean()).backward()
                for_maker.step()
                losses[-1] += third.item()
    assert recorded.counts == {"train": 6}
    assert recorded.values("loss") == approx(losses)
    assert [recorded.summary("gradient/Sequential#2_0.weight", step) for step in range(6)] == critic_gradients
    assert recorded.run.tensor("gradient/Sequential_0.weight").steps("train") == [
        *range(critic_steps - 1, 6, critic_steps)
    ]


def test_two_optimizers_on_one_backward_pass_share_a_step(record):
    with record() as recorded:
        model = Net()
        optimizers = [torch.optim.SGD(model.fc1.parameters(), 0.1), torch.optim.Adam(model.fc2.parameters())]
        for x, _ in [data()] * 4:
            model(x).sum().backward()
            expected = otel_ml.summarize(model.fc2.weight.grad) if not optimizers[1].state else expected  # noqa: F821
            nn.utils.clip_grad_value_(model.parameters(), 1e-3)
            for optimizer in optimizers:
                optimizer.step()
    assert recorded.counts == {"train": 4}
    assert recorded.summary("gradient/Net_fc2.weight") == expected
    assert recorded.run.hyperparameters["optimizer_2"] == "Adam"


@pytest.mark.parametrize("same_model", [False, True])
@pytest.mark.parametrize("batches", [lambda: loader(3), lambda: [data()] * 3], ids=["loader", "list"])
def test_optimizers_that_follow_one_another_do_not(record, batches, same_model):
    with record() as recorded:
        first, second = setup(), setup()
        if same_model:
            second = first[0], torch.optim.Adam(first[0].parameters()), first[2]
        losses = train(*first, batches()) + train(*second, batches())
    assert recorded.values("loss") == losses


@pytest.mark.parametrize("made_first", [False, True], ids=["optimizer after init", "scheduler before init"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_a_closure_runs_inside_its_step(record, kind, made_first):
    def make():
        made = setup(kind)
        return *made, torch.optim.lr_scheduler.StepLR(made[1], 100)

    made = make() if made_first else None
    sums, gradients, (x, y) = [], [], data()

    def closure():
        optimizer.zero_grad()
        (loss := criterion(model(x), y)).backward()
        sums[-1] += loss.item()
        gradients.append(otel_ml.summarize(model.fc1.weight.grad))
        return loss

    with record() as recorded:
        model, optimizer, criterion, _ = made or make()
        weights = otel_ml.summarize(model.fc1.weight)
        for _ in range(3):
            sums.append(0)
            optimizer.step(closure)
    assert recorded.values("loss") == approx(sums)
    assert recorded.values("batch_size") == [8] * 3
    assert recorded.summary("Net_fc1.weight") == weights
    assert recorded.summary("gradient/Net_fc1.weight") == gradients[0]
    assert sum(recorded.phases().values()) == approx(recorded.durations())
    assert all((recorded.phases()[name] > 0).all() for name in ("forward", "backward", "optimizer"))


class Extended(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Sharpness(torch.optim.Optimizer):
    """Moves the weights by hand between two backward passes, then lets another optimizer update."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, lr)

    @torch.no_grad()
    def shift(self, amount):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(amount)


@pytest.mark.parametrize("made_first", [False, True])
def test_an_optimizer_that_calls_another_counts_once(record, made_first):
    setup()
    made = setup(Extended) if made_first else None
    schedule = made and torch.optim.lr_scheduler.StepLR(made[1], 1)  # noqa: F841
    with record() as recorded:
        losses = train(*(made or setup(Extended)), loader(3))
    assert recorded.values("loss") == losses


def test_weights_that_move_within_an_update_do_not_split_it(record):
    with record() as recorded:
        model, optimizer, criterion = setup(Sharpness)
        for x, y in loader(5):
            for amount in (0.01, -0.01):
                criterion(model(x), y).backward()
                optimizer.shift(amount)
            optimizer.base.step()
    assert recorded.counts == {"train": 5}


@pytest.mark.parametrize("idle_optimizer", [False, True])
@pytest.mark.parametrize("how", ["in place", "through data", "autograd.grad"])
def test_updates_by_hand_have_a_step_for_each_backward_pass(record, how, idle_optimizer):
    losses, gradients = [], []
    with record() as recorded:
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1) if idle_optimizer else None  # noqa: F841
        for x, y in loader(6):
            loss = nn.functional.cross_entropy(model(x), y)
            if how == "autograd.grad":
                grads = torch.autograd.grad(loss, list(model.parameters()))
            else:
                loss.backward()
                grads = [each.grad for each in model.parameters()]
            losses.append(loss.item())
            gradients.append(otel_ml.summarize(grads[0]))
            with torch.no_grad():
                for parameter, grad in zip(model.parameters(), grads, strict=True):
                    (parameter.data if how == "through data" else parameter).sub_(0.1 * grad)
            model.zero_grad()
    assert recorded.values("loss") == losses
    assert "optimizer" not in recorded.phases()
    assert [recorded.summary("gradient/Net_fc1.weight", step) for step in (0, 2)] == gradients[0:3:2]


def test_backward_passes_with_no_update_at_all_are_steps(record):
    with record() as recorded:
        model = Net()
        for _ in range(4):
            model(data()[0]).sum().backward()
    assert recorded.counts == {"train": 4}


def test_training_by_hand_and_then_with_an_optimizer(tmp_path):
    script = """
        import torch
        weight = torch.ones(3, requires_grad=True)
        for _ in range(2):
            weight.square().sum().backward()
            weight.data -= 0.25 * weight.grad
            weight.grad = None
        optimizer = torch.optim.SGD([weight], 0.125)
        for _ in range(2):
            for _ in range(2):
                weight.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    python(script, tmp_path, OTEL_ML_ENABLED="1", OTEL_ML_OUT_DIR="run")
    recorded = Recorded(tmp_path / "run")
    assert recorded.values("loss") == [3, 3 / 4, 2 * 3 / 16, 2 * 3 / 64]
    assert (recorded.summary("SGD_param_0", 2).max, recorded.summary("gradient/SGD_param_0", 2).max) == (
        0.25,
        1,
    )


def test_a_gradient_penalty_is_not_a_loss_of_its_own(record):
    with record() as recorded:
        model, optimizer, _ = setup()
        x = data()[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        torch.autograd.grad(model(x).sum(), x)
        (loss := slope.square().sum()).backward()
        optimizer.step()
    assert recorded.counts == {"train": 1}
    assert recorded.values("loss") == [loss.item()]


def test_the_loss_is_what_was_back_propagated(record):
    with record() as recorded:
        model, optimizer, _ = setup()
        out = model(data()[0])
        out.mean().backward(torch.tensor(-1.0), retain_graph=True)
        out[:, 0].backward(torch.ones(8), retain_graph=True)
        torch.autograd.backward([out.max(), out.min()])
        optimizer.step()
    assert recorded.values("loss") == approx([(-out.mean() + out[:, 0].sum() + out.max() + out.min()).item()])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["whole", "segments"])
def test_activation_checkpointing_adds_no_step(record, where, reentrant):
    losses = []
    with record() as recorded:
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in [data()] * 3:
            x = x.clone().requires_grad_()
            if where == "whole":
                out = checkpoint(model, x, use_reentrant=reentrant)
            else:
                out = checkpoint_sequential(model, 2, x, use_reentrant=reentrant)
            (loss := nn.functional.cross_entropy(out, y)).backward()
            optimizer.step()
            losses.append(loss.item())
    assert recorded.counts == {"train": 3}
    assert recorded.values("loss") == losses
    assert recorded.run.tensor_names(collection="weights") == [f"Sequential_{n}.weight" for n in (0, 2, 4)]


@pytest.mark.parametrize("order", ["before", "after", "twice"])
@pytest.mark.parametrize("batches", [lambda: loader(4), lambda: [data()] * 4], ids=["loader", "list"])
def test_a_teacher_is_part_of_the_train_step(record, batches, order):
    with record() as recorded:
        student, optimizer, _ = setup()
        teacher = copy.deepcopy(student).eval()
        for x, _ in batches():
            out = student(x) if order == "after" else None
            with torch.no_grad():
                target = teacher(x) + (teacher(-x) if order == "twice" else 1)
            nn.MSELoss()(student(x) if out is None else out, target).backward()
            optimizer.step()
    assert recorded.counts == {"train": 4}
    assert recorded.values("batch_size") == [8] * 4


def test_a_long_recurrence_is_one_step_with_one_forward_span(record):
    with record() as recorded:
        cell = nn.RNNCell(2, 2)
        optimizer = torch.optim.SGD(cell.parameters(), 0.1)
        for _ in range(2):
            state = None
            for _ in range(1500):
                state = cell(torch.ones(5, 2), state)
            state.sum().backward()
            optimizer.step()
    assert recorded.counts == {"train": 2}
    assert recorded.values("batch_size") == [5, 5]
    assert [span["name"] for span in recorded.spans].count("forward") == 2


class Slow(torch.utils.data.Dataset):
    def __init__(self):
        self.transform = nn.Linear(4, 4)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(NAP)
        with torch.no_grad():
            return self.transform(torch.ones(4)), 0


@pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_the_wait_for_data_is_measured_and_workers_record_nothing(record, options):
    with record() as recorded:
        made, batches = setup(), DataLoader(Slow(), **options)
        losses = train(*made, batches) + train(*made, batches)
        del batches
    assert recorded.counts == {"train": 8}
    assert recorded.values("loss") == losses
    assert recorded.run.workers() == ["worker_0"]
    assert (recorded.phases()["data"][[0, 4]] >= NAP).all()
    assert len(recorded.spans) == len({span["spanId"] for span in recorded.spans})


def test_the_step_that_fails_is_recorded_as_failed(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        with pytest.raises(RuntimeError):
            train(model, optimizer, criterion, [data(), data(), (torch.ones(8, 5), None)])
    failed = [span for span in recorded.spans if span.get("status", {}).get("code") == 2]
    assert {span["name"]: (span.get("ml.step"), span["error.type"]) for span in failed} == {
        "train step": (2, "RuntimeError"),
        "forward": (None, "RuntimeError"),
    }
