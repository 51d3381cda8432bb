"""What a `model_fn` was seen to do. It holds only names, so it keeps no graph alive."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from otel_ml.adapters.estimator import graphs


class Derivative(NamedTuple):
    target: str
    values: str
    rows: str | None


@dataclass
class Description:
    mode: str | None = None
    model: str | None = None  # The name that `watch` gave.
    loss: str | None = None
    inputs: dict[str, str] = field(default_factory=dict)  # From the recorded name to the graph's.
    outputs: dict[str, str] = field(default_factory=dict)
    derivatives: dict[str, list[Derivative]] = field(default_factory=dict)  # By the variable's name.

    def note_call(self, features: Any, labels: Any, spec: Any) -> None:
        self.loss = spec.loss.name if isinstance(spec.loss, tf.Tensor) else None
        self.inputs = dict((*_named("inputs", features), *_named("labels", labels)))
        self.outputs = dict(_named("outputs", spec.predictions))

    def note_gradients(self, targets: Any, sources: Any, gradients: Any) -> None:
        target = graphs.flat(targets)[0]
        for source, gradient in zip(graphs.flat(sources), graphs.flat(gradients), strict=False):
            if isinstance(source, tf.Variable) and gradient is not None:
                sparse = isinstance(gradient, tf.IndexedSlices)
                values, rows = (gradient.values, gradient.indices.name) if sparse else (gradient, None)
                self.derivatives.setdefault(source.name, []).append(
                    Derivative(target.name, values.name, rows)
                )


def _named(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, tf.Tensor):
        yield name, value.name
    elif isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named(f"{name}/{key}", child)
