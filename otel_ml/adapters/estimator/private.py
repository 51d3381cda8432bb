"""All that is used of TensorFlow's and Estimator's private API. None stands for what a version lacks."""

from __future__ import annotations

import sys
from typing import Any

CALL_MODEL_FN = "_call_model_fn"
DIFFERENTIATE = "_GradientsHelper"


def model_fn_caller(estimator_class: type) -> Any:
    """`(estimator, features, labels, mode, config)`, which returns the `EstimatorSpec`."""
    return getattr(estimator_class, CALL_MODEL_FN, None)


def gradients_module() -> Any:
    """`tf.gradients`, and every optimizer that has no tape, end up in its `(ys, xs, ...)`."""
    module = sys.modules.get("tensorflow.python.ops.gradients_util")
    return module if hasattr(module, DIFFERENTIATE) else None
