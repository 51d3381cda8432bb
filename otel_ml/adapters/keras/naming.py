"""smdebug's names for TensorFlow's tensors."""

from __future__ import annotations

import weakref
from typing import Any

from otel_ml.adapters.keras.hearing import Board
from otel_ml.collections import CollectionKeys as Keys

# By which readers find a collection's members.
REGEXES = {
    Keys.WEIGHTS: ["(^|/)weights/(?!.*[Bb]ias[^/]*$)"],
    Keys.BIASES: ["(^|/)weights/.*[Bb]ias[^/]*$"],
    Keys.LOSSES: ["^(val_)?loss$"],
    Keys.INPUTS: ["^inputs(_|$)"],
    Keys.OUTPUTS: ["^outputs(_|$)"],
    Keys.LAYERS: ["^[^/]+/(in|out)puts(_[^/]*)?$"],
    Keys.OPTIMIZER_VARIABLES: ["^(?!weights/)[^/]+/[^/]+:0$"],
}


class Names:
    """No two living variables share a name: the second `w` is `w#2`."""

    def __init__(self) -> None:
        self._stems: dict[int, str] = {}
        self._taken: dict[str, weakref.ref[Any]] = {}

    def stem(self, variable: Any) -> str:
        """Such as `dense/kernel`."""
        known = self._stems.get(id(variable))
        if known is not None and self._taken[known]() is variable:
            return known
        return self.give(variable, own_name(variable))

    def give(self, variable: Any, wanted: str) -> str:
        stem, count = wanted, 1
        while (holder := self._taken.get(stem, lambda: None)()) is not None and holder is not variable:
            count += 1
            stem = f"{wanted}#{count}"
        self._stems[id(variable)], self._taken[stem] = stem, weakref.ref(variable)
        return stem

    def weight(self, variable: Any, *, in_fit: bool) -> tuple[str, str]:
        """With its collection."""
        stem = self.stem(variable)
        name = f"{stem.partition('/')[0]}/weights/{stem}:0" if in_fit else f"weights/{stem}:0"
        return name, Keys.BIASES if "bias" in stem.rpartition("/")[2].lower() else Keys.WEIGHTS

    def gradient(self, variable: Any) -> str:
        return f"gradients/{self.stem(variable)}Grad"


def own_name(variable: Any) -> str:
    """Keras 3 begins some variables' paths with their model's name, which Keras 2 never did."""
    path: str = getattr(variable, "path", None) or variable.name.partition(":")[0]
    first, _, rest = path.partition("/")
    return rest if "/" in rest and first in Board.model_names else path


def optimizer_variable(label: str, variable: Any) -> str:
    name = "iter" if variable.name == "iteration" else variable.name
    return f"{label}/{name}:0"
