"""Tell weights that have been trained from those that an initialiser has just drawn."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from otel_ml.diagnosis.snapshot import Snapshot, is_gradient

_MANY = 64  # Values, which are enough to show their distribution's shape.


def were_trained(tensors: Snapshot, among: Collection[str] | None = None) -> bool:
    """Of the parameters that get gradients, or those of them that are named. In doubt, they were not.

    Initialisers make constants and uniform draws, and training leaves neither. Where the weights are drawn
    from a bell curve, the biases are still zero, or within PyTorch's bound.
    """
    layout = tensors.layout
    known = layout.weights >= 0
    if among is not None:
        known &= np.array([name in among for name in layout.parameters], bool)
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


def is_adapted(tensors: Snapshot) -> bool:
    """Most weights are frozen, beside a matrix that starts at zero and so leaves the model as it was."""
    layout, count = tensors.layout, tensors.column("count")
    learning = layout.weights[(layout.weights >= 0) & ~layout.biases]
    weights = [row for name, row in layout.rows.items() if "weight" in name and not is_gradient(name)]
    starts_at_zero = (tensors.column("l2")[learning] == 0) & (count[learning] >= _MANY)
    return bool(starts_at_zero.any() and count[weights].sum() > 2 * count[learning].sum())
