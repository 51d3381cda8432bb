"""PyTorch runs in one process."""

import math
import time

import numpy as np
import torch
from torch import nn

from .cases import (
    digits,
    in_layers,
    learnt,
    named,
    require,
    require_flat,
    require_health,
    require_overfit,
)
from .torch_training import Training

ANY = "mlp cnn rnn transformer"

# Healthy runs


def healthy(training):
    training.run()
    require_health(training.losses, training.validation)


def plain(kind, draw):
    healthy(Training(draw, kind, activation=draw.choice(["relu", "gelu", "tanh"])))


def warm_up_and_cosine(kind, draw):
    training = Training(draw, kind, activation="gelu", norm=True)
    steps, warm = training.steps, draw.randrange(30, 110)
    training.optimizer = torch.optim.AdamW(training.net.parameters(), 5e-3, weight_decay=0.05)
    training.schedule = lambda step: min(step / warm, 1) * (1 + math.cos(math.pi * step / (steps - 1))) / 2
    training.clip = 1.0
    healthy(training)


def step_schedule(kind, draw):
    training = Training(draw, kind, norm=True, steps=420)
    training.optimizer = torch.optim.SGD(training.net.parameters(), 0.03, momentum=0.9, weight_decay=1e-4)
    training.schedule = lambda step: 0.1 ** (step // 150)
    healthy(training)


def restarts(kind, draw):
    training = Training(draw, kind, steps=400)
    training.schedule = lambda step: 1 + math.cos(math.pi * (step % 100) / 100)
    healthy(training)


def float16_with_overflows(kind, draw):
    training = Training(draw, kind)
    training.precision, training.clip = torch.half, draw.choice([None, 1.0])
    healthy(training)


def bfloat16(kind, draw):
    training = Training(draw, kind)
    training.precision = torch.bfloat16
    healthy(training)


def frozen_layer(kind, draw):
    training = Training(draw, kind)
    training.net.layers[0].requires_grad_(False)
    healthy(training)


def unfrozen_later(kind, draw):
    training, at = Training(draw, kind), draw.randrange(40, 120)
    training.before = lambda step, x, y: training.net.layers[0].requires_grad_(step >= at) and None
    healthy(training)


def noisy_labels(kind, draw):
    training = Training(draw, kind, data=digits(draw, wrong=0.1), dropout=0.2, steps=400)
    training.batch_size = 16
    healthy(training)


def small_batches(kind, draw):
    training = Training(draw, kind, steps=600)
    training.batch_size, training.validates = 4, False
    healthy(training)


def accumulation(kind, draw):
    training = Training(draw, kind, steps=130)
    training.micro_batches, training.batch_size = 3, 16
    healthy(training)


def converged(kind, draw):
    training = Training(draw, kind, steps=1500)
    training.noise, training.validates = draw.choice([0, 0.3]), False
    healthy(training)


def regression(kind, draw):
    healthy(Training(draw, kind, regression=True, activation=draw.choice(["relu", "tanh"])))


def short(kind, draw):
    training = Training(draw, kind, steps=draw.randrange(15, 40)).run()
    require(learnt(training.losses, 1), "it did not learn")


def compiled_once(kind, draw):
    torch.compiler.reset()
    training = Training(draw, kind)
    training.model = torch.compile(training.net, backend="eager")
    healthy(training)


# Faults


def nan_input(kind, draw):
    training = Training(draw, kind, steps=150)
    at, value = draw.randrange(15, 140), draw.choice([math.nan, math.inf])
    training.before = lambda step, x, y: (x.index_fill(1, torch.tensor(5), value), y) if step == at else None
    require(training.run().first_bad_loss() == at, "the loss stayed finite")
    return named("input", step=at)


def nan_target(kind, draw):
    training, at = Training(draw, kind, steps=150, regression=True), draw.randrange(15, 140)
    training.before = lambda step, x, y: (
        (x, y.index_fill(0, torch.tensor(2), math.nan)) if step == at else None
    )
    require(training.run().first_bad_loss() == at, "the loss stayed finite")
    return named("input", step=at)


def nan_in_module(kind, draw):
    training, at = Training(draw, kind, steps=150, norm=True), draw.randrange(15, 140)
    training.clip, training.precision = draw.choice([None, 1.0]), draw.choice([None, None, torch.bfloat16])
    inner = ["stem.block.norm2", "stem.block.linear1"] if kind == "transformer" else []
    path = draw.choice(["layers.0", "norms.0", "head", *inner])
    fault = draw.choice([torch.log, torch.sqrt, lambda x: x / (x - x), lambda x: (x * 500).exp() * x])
    training.net.get_submodule(path).register_forward_hook(
        lambda module, x, y: fault(y) if len(training.losses) == at and module.training else None
    )
    require(training.run().first_bad_loss() == at, "the loss stayed finite")
    return named(path, step=at)


def nan_gradient(kind, draw):
    """The square root of a distance of zero is finite, and its slope is not."""
    training, at = Training(draw, kind, steps=150), draw.randrange(15, 140)
    training.clip, index = draw.choice([None, 1.0]), draw.randrange(len(training.net.layers))
    training.net.layers[index].register_forward_hook(
        lambda module, x, y: (
            y + (y - y.detach()).square().sum().sqrt() if len(training.losses) == at else None
        )
    )
    require(training.run().first_bad_loss() == at + 1, "the loss was not finite, or stayed so")
    return named(*(f"gradient/Net_layers.{index}.{each}" for each in ("weight", "bias")), step=at)


def _exploded(training):
    seen = []
    training.after = lambda step: seen.append(training.gradient_norms())  # Before any clipping.
    require(training.run().first_bad_loss() is None, "it overflowed")
    return in_layers([name for name in seen[0] if max(norms[name] for norms in seen) > 1e4])


def large_initial_weights(kind, draw):
    training = Training(draw, kind, depth=10, steps=120)
    for layer in training.net.layers:
        nn.init.normal_(layer.weight, std=draw.uniform(6, 9) / layer.weight[0].numel() ** 0.5)
    return _exploded(training)


def growing_weights(kind, draw):
    """A weight decay of the wrong sign, under clipping."""
    training, at = Training(draw, kind, depth=5, steps=230), draw.randrange(100, 130)
    training.clip = 1.0

    def grow(step, x, y):
        for layer in training.net.layers if step >= at else ():
            layer.weight.data.mul_(1.04)

    training.before = grow
    return _exploded(training)


def _vanished(training):
    training.optimizer = torch.optim.SGD(training.net.parameters(), 0.05)
    norms = training.run().gradient_norms()
    return in_layers([name for name, norm in norms.items() if norm < 1e-5 * max(norms.values())])


def deep_sigmoids(kind, draw):
    return _vanished(Training(draw, kind, activation="sigmoid", depth=draw.randrange(10, 15), steps=130))


def small_initial_weights(kind, draw):
    training = Training(draw, kind, activation="tanh", depth=draw.randrange(7, 10), steps=130)
    for layer in training.net.layers:
        nn.init.normal_(layer.weight, std=0.01)
    return _vanished(training)


def dead_layer(kind, draw):
    training, at = Training(draw, kind), draw.choice([0, draw.randrange(20, 90)])
    index, share = draw.randrange(len(training.net.layers)), draw.choice([0.92, 1])
    bias = training.net.layers[index].bias

    def kill(step, x, y):
        if step == at:
            bias.data[: math.ceil(share * len(bias))] = -20

    training.before = kill
    require((training.run().inputs_of(index).amax(0) <= 0).float().mean() >= 0.9, "the units live")
    return in_layers([f"layers.{index}", f"acts.{index}"])


def saturated_layer(kind, draw):
    training = Training(draw, kind, activation=draw.choice(["tanh", "sigmoid"]))
    index = draw.randrange(len(training.net.layers))
    training.net.layers[index].weight.data.mul_(draw.uniform(300, 600))
    require(
        (training.run().inputs_of(index).abs() > 5.3).float().mean() > 0.85, "the units are not saturated"
    )
    return in_layers([f"layers.{index}", f"acts.{index}"])


def unscaled_inputs(kind, draw):
    data = [(images * 255, labels) for images, labels in digits(draw)]
    training = Training(draw, kind, activation="tanh", data=data).run()
    require((training.inputs_of(0).abs() > 2.7).float().mean() > 0.85, "the units are not saturated")
    return in_layers(["layers.0", "acts.0"])


def _stuck(training, path):
    weight = training.net.get_submodule(path).weight
    before = weight.detach().clone()
    require(training.run() and weight.grad.any() and weight.equal(before), "it moved")
    return in_layers([path])


def left_out_of_optimizer(kind, draw):
    training, path = Training(draw, kind), draw.choice(["layers.0", "head"])
    others = [each for name, each in training.net.named_parameters() if not name.startswith(path)]
    training.optimizer = torch.optim.Adam(others, 3e-3)
    return _stuck(training, path)


def head_replaced_late(kind, draw):
    training = Training(draw, kind)
    training.net.head = nn.Linear(training.net.head.in_features, 10)
    return _stuck(training, "head")


def rate_too_high(kind, draw):
    training = Training(draw, kind, activation="gelu", norm=True)
    training.optimizer = torch.optim.Adam(training.net.parameters(), draw.uniform(1, 3))
    require(training.run().first_bad_loss() is None and np.mean(training.losses[-30:]) > 1.5, "it learnt")
    return in_layers(["stem", "layers", "norms", "head"])


def rate_too_low(kind, draw):
    training = Training(draw, kind)
    training.optimizer = torch.optim.Adam(training.net.parameters(), draw.uniform(2e-8, 5e-8))
    require_flat(training.run().losses)
    return in_layers(["stem", "layers", "head"])


def labels_out_of_step(kind, draw):
    training = Training(draw, kind, steps=draw.randrange(500, 700), activation="gelu")
    training.optimizer = torch.optim.Adam(training.net.parameters(), 1e-3)
    training.before = lambda step, x, y: (x, y[torch.randperm(len(y))].roll(1))
    training.validates, training.batch_size = False, 64
    require_flat(training.run().losses)
    return named("loss")


def corrupt_batch(kind, draw):
    training = Training(draw, kind, steps=330, regression=draw.random() < 0.5)
    at, training.clip = draw.randrange(200, 290), 1.0

    def corrupt(step, x, y):
        return (x, y * 30 if y.is_floating_point() else (y + 5) % 10) if step == at else None

    training.before = corrupt
    losses = training.run().losses
    require(losses[at] > 8 * max(losses[at - 30 : at]), "the loss did not stand out")
    return named("loss", step=at)


def few_noisy_samples(kind, draw):
    training = Training(draw, kind, steps=600, data=digits(draw, 128, wrong=0.3))
    training.noise, training.batch_size = 0, 32
    require_overfit(training.run().losses, training.validation)
    return named("loss")


def slow_loader(kind, draw):
    training = Training(draw, kind, steps=130)
    training.train.delay = draw.uniform(0.04, 0.06)
    training.run()
    return named("data")


def slows_down(kind, draw):
    training, at = Training(draw, kind, steps=300), draw.randrange(140, 180)
    phase, delay = draw.choice(["forward", "other"]), draw.uniform(0.04, 0.06)

    def wait(*_):
        if len(training.losses) >= at and training.net.training:
            time.sleep(delay)

    if phase == "forward":
        training.net.head.register_forward_hook(wait)
    else:
        training.after = wait
    training.run()
    return named(phase)


def changing_shapes(kind, draw):
    torch.compiler.reset()
    training, every = Training(draw, kind, steps=130), draw.randrange(3, 12)
    training.model = torch.compile(training.net, backend="aot_eager", dynamic=False)
    training.before = lambda step, x, y: (x[step // every % 16 :], y[step // every % 16 :])
    training.run()
    return in_layers(["Net.forward", "forward", "Net"])


CASES = [
    (None, plain, 4, ANY),
    (None, warm_up_and_cosine, 3, ANY),
    (None, step_schedule, 2, ANY),
    (None, restarts, 1, ANY),
    (None, float16_with_overflows, 2, "mlp transformer"),
    (None, bfloat16, 1, "mlp transformer"),
    (None, frozen_layer, 2, ANY),
    (None, unfrozen_later, 1, ANY),
    (None, noisy_labels, 2, ANY),
    (None, small_batches, 1, ANY),
    (None, accumulation, 1, ANY),
    (None, converged, 2, "mlp"),
    (None, regression, 1, ANY),
    (None, short, 2, ANY),
    (None, compiled_once, 1, "mlp cnn"),
    ("non_finite", nan_input, 2, ANY),
    ("non_finite", nan_target, 1, ANY),
    ("non_finite", nan_in_module, 4, ANY),
    ("non_finite", nan_gradient, 2, ANY),
    ("exploding_gradients", large_initial_weights, 2, "mlp cnn rnn"),
    ("exploding_gradients", growing_weights, 2, ANY),
    ("vanishing_gradients", deep_sigmoids, 2, ANY),
    ("vanishing_gradients", small_initial_weights, 1, ANY),
    ("dead_units", dead_layer, 4, ANY),
    ("saturated_activation", saturated_layer, 2, ANY),
    ("saturated_activation", unscaled_inputs, 1, "mlp"),
    ("not_updating", left_out_of_optimizer, 2, ANY),
    ("not_updating", head_replaced_late, 1, ANY),
    ("update_ratio", rate_too_high, 2, ANY),
    ("update_ratio", rate_too_low, 1, ANY),
    ("loss_not_decreasing", labels_out_of_step, 2, ANY),
    ("loss_spike", corrupt_batch, 3, ANY),
    ("overfit", few_noisy_samples, 2, ANY),
    ("input_bound", slow_loader, 2, ANY),
    ("slowdown", slows_down, 2, ANY),
    ("recompiles", changing_shapes, 1, "mlp cnn"),
]
