"""The first NaN or Inf: its exact step, and where it came from."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.adapters.pytorch.nets import data, evaluate, loader, setup, train
from tests.adapters.pytorch.test_accelerator import device  # noqa: F401

AT = 27  # Between summarised steps, and on the steady path.


class Fault(nn.Module):
    """It has no weights, and does nothing until it is given something to do."""

    does = None

    def forward(self, x):
        return x if self.does is None else self.does(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc, self.fault = nn.LayerNorm(8), nn.Linear(8, 8), Fault()

    def forward(self, x):
        return x + F.relu(self.fault(self.fc(self.norm(x))))


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.embed = Fault(), nn.Linear(4, 8)
        self.encoder, self.decoder = Block(), Block()
        self.head, self.last = nn.Linear(8, 3), Fault()

    def forward(self, x):
        return self.last(self.head(self.decoder(self.encoder(self.embed(self.first(x))))))


def origins(recorded):
    return [{**each.data, "step": each.step - each.data["ago"]} for each in recorded.run.notes("origin")]


def run(record, before=None, after=None, *, loss=F.mse_loss, optimizer=torch.optim.SGD, at=AT, **settings):
    """`before(model, x, y)` and `after(model)` come before and after the backward pass of step `at`."""
    clips = settings.pop("clips", False)
    with record(**settings) as recorded:
        torch.manual_seed(0)
        model = Deep()
        optimizer = optimizer(model.parameters(), lr=0.01)
        for step in range(at + 4):
            x, y = torch.randn(8, 4), torch.randn(8, 3)
            if step == at and before:
                before(model, x, y)
            optimizer.zero_grad()
            loss(model(x), y).backward()
            if step == at and after:
                after(model)
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    (origin,) = origins(recorded)
    return origin


def said(origin):
    return origin["step"], origin["where"], origin.get("subject")


def spoil(x):
    x = x.clone()
    x[0, 0] = math.nan
    return x


FAULTS = {
    "log": torch.log,
    "sqrt": torch.sqrt,
    "division": lambda x: x / 0,
    "overflow": lambda x: torch.exp(x * 1e4),
    "power": lambda x: x**0.3,
    "product": lambda x: x * math.nan,
    "sum": lambda x: x + math.inf,
    "masked row": lambda x: x.masked_fill(torch.ones_like(x, dtype=torch.bool), -math.inf).softmax(-1),
    "acos": lambda x: torch.acos(x * 100),
    "write": spoil,
}


@pytest.mark.parametrize("path", ["encoder.fault", "decoder.fault", "last", "first"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_module_that_made_it_is_named(record, fault, path):
    origin = run(record, lambda model, x, y: setattr(model.get_submodule(path), "does", FAULTS[fault]))
    assert said(origin) == (AT, "module", path)
    assert origin["batch_finite"] is True


def test_so_is_one_whose_hook_made_it_on_a_summarised_step(record):
    def hook(model, x, y):
        model.decoder.norm.register_forward_hook(lambda module, inputs, output: output / 0)

    origin = run(record, hook, at=10)
    assert said(origin) == (10, "module", "decoder.norm") and origin["operation"] == "Div"


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_input_is_the_origin(record, value):
    origin = run(record, lambda model, x, y: x[1, :2].fill_(value))
    assert said(origin) == (AT, "input", "input")
    assert (origin["nan"] + origin["inf"], origin["size"]) == (2, 32)


@pytest.mark.parametrize("loss", [F.mse_loss, nn.L1Loss(), lambda out, y: ((out - y) ** 2).mean()])
def test_so_is_a_bad_target(record, loss):
    assert said(run(record, lambda model, x, y: y[0].fill_(math.nan), loss=loss)) == (AT, "input", "input")


def test_a_loss_can_make_it_from_finite_outputs(record):
    def loss(out, y):
        return (out.square() + y.abs().min()).log().mean()

    def zero(model, x, y):
        y.zero_()
        model.last.does = lambda x: x * 0

    origin = run(record, zero, loss=loss)
    assert said(origin) == (AT, "loss", "loss") and origin["operation"] == "Log"


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("how", [{}, {"clips": True}, {"at": 10}, {"find_origin": True}], ids=str)
def test_a_bad_gradient_under_a_finite_loss_has_its_own_step(record, optimizer, how):
    def singular(model, x, y):
        model.decoder.fault.does = lambda x: x + (x * 0).sqrt()

    origin = run(record, singular, optimizer=optimizer, **how)
    assert said(origin) == (how.get("at", AT), "gradient", "gradient/Deep_decoder.fc.weight")


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_single_bad_gradient_is_found(record, value):
    origin = run(record, after=lambda model: model.embed.bias.grad[0].fill_(value))
    assert said(origin) == (AT, "gradient", "gradient/Deep_embed.bias") and origin["others"] == 0


@pytest.mark.parametrize("fault", [lambda x: x - math.inf, lambda x: (x * 0).log()])
def test_minus_infinity_is_no_mask_to_a_layer(record, fault):
    origin = run(record, lambda model, x, y: setattr(model.first, "does", fault))
    assert said(origin) == (AT, "module", "first")


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_weights_that_the_program_spoilt_are_no_gradients_fault(record, optimizer):
    origin = run(record, lambda m, x, y: m.decoder.norm.weight.detach().fill_(math.nan), optimizer=optimizer)
    assert said(origin) == (AT, "weights", "decoder.norm") and origin["tensor"] == "Deep_decoder.norm.weight"


@pytest.mark.parametrize("how", [{"clips": True}, {"at": 11}], ids=str)
def test_nor_through_data_once_the_last_gradients_were_seen_to_be_finite(record, how):
    origin = run(record, lambda model, x, y: model.encoder.fc.weight.data.fill_(math.nan), **how)
    assert said(origin) == (how.get("at", AT), "weights", "encoder.fc")


def test_a_gradient_that_is_spoilt_after_its_summary_is_found(record):
    origin = run(record, after=lambda model: model.head.bias.grad.fill_(math.nan), at=10)
    assert said(origin) == (10, "gradient", "gradient/Deep_head.bias")


def test_a_mask_of_minus_infinity_is_ordinary(record):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.fault = Fault()

        def forward(self, x, mask):
            scores = self.layer(x, mask) + mask
            return self.fault(scores.log_softmax(-1).exp())

    with record() as recorded:
        model, mask = Attending(), nn.Transformer.generate_square_subsequent_mask(8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(6):
            model.fault.does = FAULTS["product"] if step == 4 else None
            model(torch.randn(2, 8, 8), mask).square().mean().backward()
            optimizer.step()
    assert list(map(said, origins(recorded))) == [(4, "module", "fault")]


def test_a_scalers_overflow_is_ordinary(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
        for x, y in loader(20):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = criterion(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2.0**25 and origins(recorded) == []


def test_a_checkpointed_block_is_not_run_again(record):
    def calls():
        model, seen = Deep(), []
        model.decoder.register_forward_pre_hook(lambda *_: seen.append(1))
        model.last.does = FAULTS["log"]
        hidden = checkpoint(model.decoder, model.embed(data()[0]), use_reentrant=False)
        model.last(model.head(hidden) - 100).mean().backward()
        return len(seen)

    with record() as recorded:
        ours = calls()
    assert ours == calls() and list(map(said, origins(recorded))) == [(0, "module", "last")]


def test_inside_a_checkpointed_block_only_the_block_is_named(record):
    with record() as recorded:
        model = Deep()
        model.decoder.fault.does = FAULTS["log"]
        model.forward = lambda x: model.head(checkpoint(model.decoder, model.embed(x), use_reentrant=False))
        model(data()[0]).mean().backward()
    assert list(map(said, origins(recorded))) == [(0, "module", "decoder")]


def test_a_compiled_model_is_named_whole_and_its_batch_and_gradients_are_checked(record):
    def compiled(fault):
        torch.compiler.reset()
        with record() as recorded:
            model = Deep()
            call, optimizer = torch.compile(model, backend="aot_eager"), torch.optim.SGD(model.parameters())
            for step in range(6):
                x = fault(model, data()[0]) if step == 4 else data()[0]
                call(x).square().mean().backward()
                optimizer.step()
        return list(map(said, origins(recorded)))

    def gradient(model, x):
        model.embed.bias.register_hook(lambda each: each / 0)
        return x

    assert compiled(lambda model, x: x / 0) == [(4, "input", "input")]
    assert compiled(gradient) == [(4, "gradient", "gradient/Deep_embed.bias")]
    assert compiled(lambda model, x: setattr(model.last, "does", FAULTS["division"]) or x) == [
        (4, "module", "Deep")
    ]


def test_memory_that_was_freed_under_a_saved_tensor_is_not_read(record):
    """As FSDP does with its weights between the forward and the backward pass."""
    with record() as recorded:
        model, weight = Deep(), torch.randn(3, 1_000_000)
        output = model(data()[0]) @ weight
        loss = output.sum() / 0 + output.sum()
        weight.untyped_storage().resize_(0)
        loss.register_hook(lambda _: weight.untyped_storage().resize_(12_000_000) and None)
        loss.backward()
    assert list(map(said, origins(recorded))) == [(0, "loss", "loss")]


@pytest.mark.parametrize("at", [2, AT])
@pytest.mark.parametrize("then", ["break", "continue", "mend"])
def test_a_loss_that_the_program_keeps_from_backward_counts_unless_it_is_mended(record, at, then):
    with record() as recorded:
        model, optimizer, criterion = setup()
        for step, (x, y) in enumerate(loader(at + 3)):
            optimizer.zero_grad()
            loss = criterion(output := model(x), y * 0 - 100 if step == at else y)
            if loss.isnan() and then == "break":
                break
            if loss.isnan() and then == "continue":
                continue
            (output.sum() * 0 if loss.isnan() else loss).backward()
            optimizer.step()
    assert list(map(said, origins(recorded))) == [(at, "loss", "CrossEntropyLoss")] * (then != "mend")


def test_a_last_bad_update_shows_in_evaluation(record):
    with record() as recorded:
        model, optimizer, criterion = setup()
        train(model, optimizer, criterion, loader(5))
        model.fc2.bias.register_hook(lambda gradient: gradient * math.nan)
        train(model, optimizer, criterion, loader(1))
        evaluate(model, criterion, loader(2))
    (note,) = recorded.run.notes("origin")
    assert (note.mode, note.step, note.data["subject"]) == ("train", 5, "gradient/Net_fc2.bias")


def test_on_an_accelerator_the_step_is_exact_with_no_wait_and_the_origin_is_asked_for(record, device):  # noqa: F811
    with record() as recorded:
        model, optimizer, criterion = setup()
        model.fc1.register_forward_hook(lambda *_: device.launch(0.01))
        train(model, optimizer, criterion, loader(4))
        model.fc2.register_forward_hook(lambda module, x, y: y + (y * 0).sqrt())
        losses = train(model, optimizer, criterion, loader(3))
        assert device.waits == 0 and math.isfinite(losses[0])
    assert list(map(said, origins(recorded))) == [(4, "unknown", None)]
    assert said(run(record, lambda m, x, y: x.fill_(math.nan), find_origin=True)) == (AT, "input", "input")


def test_no_batch_is_kept_alive(record):
    with record():
        model, optimizer, criterion = setup()
        gc.disable()
        try:
            for step in range(20):
                x, y = data()
                x = x * (math.nan if step == 17 else 1)
                train(model, optimizer, criterion, [(x, y)])
                batch = weakref.ref(x)
                del x
                assert batch() is None
        finally:
            gc.enable()
