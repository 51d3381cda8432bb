"""Runs that last long enough for memory to show a trend. They mostly wait, beside the other groups."""

import time

import torch

from .cases import named, require_health
from .torch_training import Training

STEPS, PAUSE = 400, 0.08


def _keeping(kind, draw, most):
    """Each step keeps some megabytes, as a history of outputs does, up to `most` of them."""
    training, kept, size = Training(draw, kind, steps=STEPS), [], draw.randrange(400_000, 600_000)

    def keep(step):
        time.sleep(PAUSE)
        if len(kept) < most:
            kept.append(torch.ones(size))

    training.after = keep
    training.run()
    kept.clear()
    return training


def cache_that_fills(kind, draw):
    training = _keeping(kind, draw, draw.randrange(40, 80))
    require_health(training.losses, training.validation)


def outputs_kept(kind, draw):
    _keeping(kind, draw, STEPS)
    return named("resident")


CASES = [(None, cache_that_fills, 1, "mlp cnn"), ("memory_growth", outputs_kept, 1, "mlp cnn")]
