"""What the Trainer tells no callback, and is read from its loop where PyTorch is not patched."""

from __future__ import annotations

import sys
from collections.abc import Container, Mapping
from types import FrameType
from typing import Any

_TRAINING_LOOPS = ("_run_epoch", "_inner_training_loop")

# Variables of the training loop
LOSS, BATCH, NORM = "tr_loss_step", "inputs", "grad_norm"


def training_variables() -> Mapping[str, Any]:
    frame = _caller(_TRAINING_LOOPS)
    return {} if frame is None else frame.f_locals


def inference_call() -> tuple[str, float] | None:
    """Whether `evaluate` or `predict` is running, and the Unix time at which its loop began."""
    frame = _caller(("evaluate", "predict"))
    started = None if frame is None else frame.f_locals.get("start_time")
    return (frame.f_code.co_name, started) if frame is not None and isinstance(started, float) else None


def _caller(names: Container[str]) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name not in names:
        frame = frame.f_back
    return frame
