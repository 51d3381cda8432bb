"""Dead and saturated units, update ratios and recompiles."""

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.adapters.pytorch.nets import PARAMETERS, Net, loader, setup, train
from tests.adapters.pytorch.test_accelerator import device  # noqa: F401


class Stack(nn.Module):
    """Three of the first layer's four units are far below zero, and the fourth is far above."""

    def __init__(self, layer, activation):
        super().__init__()
        self.layer, self.act, self.head = layer, activation, nn.LazyLinear(1)
        with torch.no_grad():
            layer.weight.mul_(0.01)
            layer.bias.copy_(torch.tensor([-20.0, -20.0, 0.5, -20.0]))

    def forward(self, x):
        return torch.sigmoid(self.head(self.act(self.layer(x)).flatten(1)))


def units(record, model, *shape):
    with record() as recorded:
        model(torch.randn(*shape)).sum().backward()
    (note,) = recorded.run.notes("units")
    return note.data["modules"]


LAYERS = [
    (lambda: nn.Linear(5, 4), (6, 5), 6),
    (lambda: nn.Linear(5, 4), (6, 7, 5), 42),
    (lambda: nn.Conv1d(5, 4, 1), (6, 5, 7), 42),
    (lambda: nn.Conv2d(5, 4, 1), (6, 5, 3, 3), 54),
]


@pytest.mark.parametrize(("layer", "shape", "rows"), LAYERS)
@pytest.mark.parametrize(
    ("activation", "name", "kind", "key"),
    [
        (nn.ReLU(inplace=True), "act", "relu", "dead"),
        (nn.GELU(), "act", "gelu", "dead"),
        (nn.Tanh(), "act", "tanh", "saturated"),
        (F.relu, "layer", "relu", "dead"),
        (F.relu6, "layer", "relu6", "dead"),
        (torch.sigmoid, "layer", "sigmoid", "saturated"),
    ],
)
def test_units_are_counted_along_their_own_axis(record, layer, shape, rows, activation, name, kind, key):
    expected = {"activation": kind, "units": 4, "rows": rows, key: 0.75, "after": "layer"}
    assert units(record, Stack(layer(), activation), *shape) == {name: expected}


def test_a_shared_activation_goes_by_the_layers_before_it(record):
    relu = nn.ReLU()
    model = nn.Sequential(nn.Linear(4, 8), relu, nn.Linear(8, 6), relu, nn.Linear(6, 1))
    nn.init.constant_(model[2].bias, -100)
    found = units(record, model, 64, 4)
    assert list(found) == ["0", "2"] and found["2"]["dead"] == 1 and found["0"]["dead"] < 0.3


def test_a_recurrent_layer_is_one_entry(record):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.RNN(3, 5), nn.Linear(5, 1)
            nn.init.constant_(self.rnn.bias_ih_l0, 30)

        def forward(self, x):
            return self.head(self.rnn(x)[0])

    ((name, entry),) = units(record, Recurrent(), 40, 4, 3).items()
    assert (name, entry["saturated"], entry["units"]) == ("rnn", 1, 5)


def test_a_checkpointed_module_is_seen_and_not_run_again(record):
    class Checkpointed(Stack):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model, calls = Checkpointed(nn.Linear(5, 4), nn.ReLU()), []
    model.layer.register_forward_pre_hook(lambda *_: calls.append(1))
    assert units(record, model, 6, 5)["act"]["dead"] == 0.75 and len(calls) == 2


def test_only_summarised_steps_are_looked_at(record):
    with record() as recorded:
        train(*setup(), loader(30))
    for kind in ("units", "updates"):
        assert [(each.mode, each.step) for each in recorded.run.notes(kind)] == [
            ("train", n) for n in (0, 2, 10)
        ]


def test_an_accelerator_is_not_waited_for(record, device):  # noqa: F811
    with record() as recorded:
        model, optimizer, criterion = setup()
        model.fc1.register_forward_hook(lambda *_: device.launch(0.02))
        train(model, optimizer, criterion, loader(3))
        assert device.waits == 0
    assert [each.step for kind in ("units", "updates") for each in recorded.run.notes(kind)] == [0, 2, 0, 2]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, torch.optim.LBFGS])
def test_the_update_ratio_is_near_the_true_one(record, optimizer):
    with record() as recorded:
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(64, 512), nn.Linear(512, 3)), torch.randn(16, 64)
        before = {f"Sequential_{name}": each.detach().clone() for name, each in model.named_parameters()}

        def closure():
            model.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        optimizer(model.parameters(), lr=0.01).step(closure)
    pairs = zip(before.items(), model.parameters(), strict=True)
    true = {name: ((new - old).norm() / old.norm()).item() for (name, old), new in pairs}
    (note,) = recorded.run.notes("updates")
    assert note.data["ratios"] == approx(true, rel=0.15)


def updates_at_the_end(record, groups, after=lambda model: None):
    with record() as recorded:
        torch.manual_seed(0)
        model = Net()
        optimizer = torch.optim.SGD(groups(model), lr=0.1)
        for batch in loader(3):
            train(model, optimizer, nn.CrossEntropyLoss(), [batch])
            after(model)
    return list(recorded.run.notes("updates"))[-1].data


def test_a_parameter_in_no_optimizer_is_unchanged(record):
    found = updates_at_the_end(record, lambda model: model.fc2.parameters())
    assert sorted(found["unchanged"]) == sorted(found["unowned"]) == PARAMETERS[:2]
    assert sorted(found["ratios"]) == PARAMETERS[2:]


def test_so_is_one_whose_rate_is_zero(record):
    found = updates_at_the_end(
        record,
        lambda model: [{"params": model.fc2.parameters()}, {"params": model.fc1.parameters(), "lr": 0}],
    )
    assert sorted(found["unchanged"]) == PARAMETERS[:2] and found["unowned"] == []
    assert found["ratios"]["Net_fc1.weight"] == 0


def test_but_not_one_that_is_frozen_or_updated_by_hand(record):
    def groups(model):
        model.fc1.bias.requires_grad_(False)
        return model.fc2.parameters()

    found = updates_at_the_end(record, groups, lambda model: model.fc1.weight.data.mul_(0.9))
    assert found["unchanged"] == []


def test_each_recompile_is_noted_on_its_step_without_the_programs_values(record):
    class Tagged(Net):
        def forward(self, x, tag):
            return super().forward(x) * len(tag)

    torch.compiler.reset()
    with record() as recorded, torch._dynamo.config.patch(recompile_limit=3):
        model = torch.compile(Tagged(), backend="eager", dynamic=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for size, tag in [(4, "a"), (4, "a"), (5, "a"), (5, "secret"), (5, "a"), (7, "a"), (8, "a")]:
            model(torch.ones(size, 4), tag).sum().backward()
            optimizer.step()
    torch.compiler.reset()
    notes = list(recorded.run.notes("recompile"))
    assert [(each.step, each.data["count"], "gave_up" in each.data) for each in notes] == [
        (2, 2, False),
        (3, 3, False),
        (5, 4, True),
    ]
    assert [each.data["reason"] for each in notes[:2]] == ["the size of `x` changed", "`tag` changed"]
    assert notes[0].data["function"].endswith("forward") and notes[0].data["seconds"] > 0
