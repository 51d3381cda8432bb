"""Tell weights that have been trained from those that an initialiser has just drawn."""

from __future__ import annotations

import numpy as np

from otel_ml.diagnosis.snapshot import Snapshot

_MANY = 64  # Values, which are enough to show their distribution's shape.


def were_trained(tensors: Snapshot) -> bool:
    """Of the parameters that learn. In doubt, they were not.

    Initialisers make constants and uniform draws, and training leaves neither. Where the weights are drawn
    from a bell curve, the biases are still zero, or within PyTorch's bound.
    """
    layout = tensors.layout
    known = layout.weights >= 0
    count, least, most, _, _, l2, *_ = tensors.table[layout.weights[known]].T
    largest, biases = np.maximum(most, -least), layout.biases[known]
    matrices = ~biases & (count >= _MANY)
    constant = (least == most) & (count > 1)
    uniform = largest * np.sqrt(count) <= l2 * np.sqrt(3) * (1.01 + 1.4 / np.sqrt(count))
    if not matrices.any() or constant.any() or uniform[matrices].all():
        return False
    names = [name for name, is_known in zip(layout.parameters, known, strict=True) if is_known]
    sizes = dict(zip(names, count.tolist(), strict=True))
    return any(
        largest[row] ** 2 * sizes.get(names[row].removesuffix("bias") + "weight", np.inf) > 1.01 * count[row]
        for row in np.flatnonzero(biases & (largest > 0))
    )
