"""Two ranks of DistributedDataParallel over gloo."""

import time

import torch
from torch import distributed

from otel_ml.settings import Settings

from .cases import named
from .torch_training import Training


def _training(kind, draw, steps):
    training = Training(draw, kind, steps=steps)
    training.model = torch.nn.parallel.DistributedDataParallel(training.net)
    training.validates = False
    torch.manual_seed(draw.getrandbits(32) + distributed.get_rank())
    return training


def _culprit(draw):
    """Whether it is this rank, and what a finding must say."""
    rank = draw.randrange(2)
    return rank == distributed.get_rank(), named(f"worker_{rank}", worker=f"worker_{rank}")


def in_step(kind, draw):
    _training(kind, draw, 220).run()


def first_rank_logs(kind, draw):
    """Now and then, as for a checkpoint."""
    training = _training(kind, draw, 220)
    training.after = lambda step: time.sleep(0.1 * (step % 100 == 99 and not distributed.get_rank()))
    training.run()


def slow_loader(kind, draw):
    training, (is_slow, truth), delay = _training(kind, draw, 130), _culprit(draw), draw.uniform(0.04, 0.07)
    training.train.delay = delay * is_slow
    training.run()
    return truth


def slow_outside_any_phase(kind, draw):
    training, (is_slow, truth), delay = _training(kind, draw, 130), _culprit(draw), draw.uniform(0.04, 0.07)
    training.before = lambda step, x, y: time.sleep(delay * is_slow)
    training.run()
    return truth


def own_gradients(kind, draw):
    """One rank changes its gradients after they were averaged."""
    training, (drifts, truth), at = _training(kind, draw, 220), _culprit(draw), draw.randrange(20, 90)
    training.after = lambda step: drifts and step >= at and training.net.head.weight.grad.clamp_(-0.01, 0.01)
    training.run()
    truth.subjects, truth.worker = ["worker_[01]"], None  # Of two that differ, neither is the odd one.
    return truth


def nan_on_one_rank(kind, draw):
    training, (is_bad, truth), at = _training(kind, draw, 80), _culprit(draw), draw.randrange(15, 70)
    training.before = lambda step, x, y: (x * torch.nan, y) if is_bad and step == at else None
    training.run()
    return named("input", step=at, worker=truth.worker)


def stuck(kind, draw):
    """For longer than the default time that counts as a stall."""
    training, (is_stuck, truth), at = _training(kind, draw, 80), _culprit(draw), draw.randrange(30, 70)
    training.before = lambda step, x, y: time.sleep(3 * Settings().stall_timeout * (is_stuck and step == at))
    training.run()
    return truth


CASES = [
    (None, in_step, 1, "mlp cnn rnn transformer"),
    (None, first_rank_logs, 1, "mlp cnn"),
    ("straggler", slow_loader, 1, "mlp cnn"),
    ("straggler", slow_outside_any_phase, 1, "mlp rnn"),
    ("replica_drift", own_gradients, 2, "mlp cnn rnn transformer"),
    ("non_finite", nan_on_one_rank, 1, "mlp cnn"),
    ("hang", stuck, 1, "mlp cnn"),
]
