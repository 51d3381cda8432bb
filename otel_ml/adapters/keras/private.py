"""What we use of Keras that is not public, and the quick way to a TensorFlow tensor's memory."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def on_host(tensor: Any) -> Any:
    """`numpy()` would copy it. Other frameworks' tensors are left as they are."""
    view = getattr(type(tensor), "_numpy", None)
    return tensor if view is None else view(tensor)


def is_eager_number(value: Any) -> bool:
    """Whether it is one of TensorFlow's, which never change."""
    if not hasattr(type(value), "_numpy") or value.shape.rank:
        return False
    return bool(value.dtype.is_floating or value.dtype.is_integer)


def view_on_cpu(tensor: Any) -> Any:
    """None unless it is an eager TensorFlow tensor that is there already."""
    return tensor._numpy() if hasattr(type(tensor), "_numpy") and "CPU" in tensor.backing_device else None


def value_of(variable: Any) -> Any:
    """None while the JAX trainer has taken it. `value` would run the initializer then."""
    return variable._value if hasattr(variable, "_value") else variable.value


def whole(variable: Any) -> Any:
    """The variable that this is one replica's copy of."""
    container = getattr(variable, "_distributed_container", None)
    found = container() if container is not None else None
    return variable if found is None else found


def trainer_of(model_class: type) -> type | None:
    """The backend's base class of `Model`, which has `fit`."""
    return next((base for base in model_class.__mro__ if "make_train_function" in vars(base)), None)


def defining(kind: type, name: str) -> type:
    return next((base for base in kind.__mro__ if name in vars(base)), kind)


def epoch_iterator() -> type | None:
    return getattr(sys.modules.get("keras.src.trainers.epoch_iterator"), "EpochIterator", None)


def symbolic_check() -> Callable[[], bool]:
    """Tells whether Keras is only working out shapes."""
    module = sys.modules.get("keras.src.backend.common.symbolic_scope")
    return getattr(module, "in_symbolic_scope", lambda: False)


def batches_seen(optimizer: Any) -> Any:
    """A variable. Under accumulation, `iterations` counts only the updates."""
    return getattr(optimizer, "_iterations", None)


def rate_of(optimizer: Any) -> Any:
    """The variable, schedule or function that gives the learning rate."""
    return getattr(optimizer, "_learning_rate", None)


def loss_tracker(model: Any) -> Any:
    return getattr(model, "_loss_tracker", None)


def take_back_state(model: Any) -> None:
    """The JAX trainer empties the variables while it runs. This is what `Callback.model` does about it."""
    sync = getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None)
    if sync is not None:
        sync()


def variables_updated_by(optimizer: Any) -> list[Any]:
    return getattr(optimizer, "_trainable_variables", [])


def is_compiled_loss(loss: Any) -> bool:
    """The one that `compile` makes, to call the user's."""
    return type(loss).__name__ == "CompileLoss"


def is_stock_function(function: Any) -> bool:
    """False for a `train_function` that the user has put in place of Keras's."""
    return str(getattr(function, "__module__", "")).startswith(("keras.", "otel_ml.", "tensorflow."))


def names_of_results(model: Any) -> list[str]:
    """Of the list that `train_on_batch` returns. `metrics_names` has one name for all compiled metrics."""
    compiled = getattr(model, "_compile_metrics", None)
    groups = (getattr(each, "metrics", []) if each is compiled else [each] for each in model.metrics)
    return [metric.name for group in groups for metric in group]
