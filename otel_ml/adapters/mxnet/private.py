"""All that is used of MXNet's private API. Each has an answer for a version that lacks it."""

from __future__ import annotations

from typing import Any

from mxnet.gluon.data import dataloader

PARAMETERS = "_params"
LEARNING_RATES = "_get_lrs"  # An optimizer's, for a list of its parameters' indices.


def parameters_of(trainer: Any) -> list[Any] | None:
    return getattr(trainer, PARAMETERS, None)


def trainer_of(parameter: Any) -> Any:
    return getattr(parameter, "_trainer", None)


def optimizer_states(trainer: Any) -> dict[int, Any]:
    """By each parameter's place in the trainer. Every device has the same."""
    updaters = getattr(trainer, "_updaters", None)
    return getattr(updaters[0], "states", {}) if updaters else {}


def loss_scale(trainer: Any) -> float | None:
    """AMP's."""
    scaler = getattr(trainer, "_amp_loss_scaler", None)
    return None if scaler is None else float(scaler.loss_scale)


def has_fresh_gradient(weights: Any) -> bool:
    """Whether a backward pass has reached them since their last update."""
    return bool(getattr(weights, "_fresh_grad", True))


def is_deferred(parameter: Any) -> bool:
    return bool(getattr(parameter, "_deferred_init", None))


def is_hybridized(block: Any) -> bool:
    return bool(getattr(block, "_active", False))


def batch_size_of(loader: Any) -> int | None:
    return getattr(getattr(loader, "_batch_sampler", None), "_batch_size", None)


def in_loader_worker() -> bool:
    return getattr(dataloader, "_worker_dataset", None) is not None
