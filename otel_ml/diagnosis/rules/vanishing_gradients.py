"""Layers that the loss's signal does not reach."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from otel_ml._text import counted, number
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import TRAIN
from otel_ml.diagnosis.phrases import between, listed
from otel_ml.diagnosis.sampling import Streaks
from otel_ml.diagnosis.snapshot import Floats, Snapshot

_FAINT_EVERYWHERE = 1e-3  # Of `size`.
_UNDERFLOWING = 1e-30  # Zeros before a gradient this small are what is left of it.


class VanishingGradients(BuiltIn):
    """Tiny gradients alone are no fault: a bias before a norm layer has them, and so has a converged model.

    They vanish when they fade on the way back, so that the first layer is among those that starve.
    """

    id = "vanishing_gradients"
    needs = "gradients at two steps or more"
    restarts = True

    size = 1e-6
    ratio = 1e-4
    steps = 50

    def __init__(self) -> None:
        self._streaks = Streaks()
        self._sizes: dict[str, float] = {}
        self._largest = "", 0.0
        self._looks = 0
        self._ever_strong = False

    def on_tensors(self, tensors: Snapshot) -> None:
        layout = tensors.layout
        if tensors.mode != TRAIN or not len(layout.gradients) or tensors.broken[layout.gradients].any():
            return
        sizes = tensors.gradient_sizes
        if np.isnan(sizes).any():
            return
        self._looks += 1
        self.has_data = self._looks > 1
        top = int(sizes.argmax())
        self._ever_strong |= bool(sizes[top] >= self.size * _FAINT_EVERYWHERE)
        if not len(layers := np.flatnonzero(~layout.biases)):
            return
        bound = min(self.size, self.ratio * sizes[top]) if self._ever_strong else self.size
        # Exact zeros come of a later layer that starts at zero, or of dead units.
        faint = (sizes[layers] < bound) & (sizes[layers] > 0)
        first = int((sizes[layers] > 0).argmax())
        faint[:first] = 0 < sizes[layers[first]] < _UNDERFLOWING
        self._sizes = {}
        if faint.any() and (faint[first] or _fades(sizes[layers], faint)):
            self._sizes = {layout.parameters[each]: float(sizes[each]) for each in layers[faint]}
            self._largest = layout.parameters[top], float(sizes[top])
        self._streaks.update(tensors.step, self._sizes)
        self.review(False)

    def review(self, final: bool) -> None:
        names = self._streaks.lasting(self.steps, final)
        if not names:
            self.withdraw()
            return
        streak, size, (largest, most) = self._streaks[names[0]], self._sizes[names[0]], self._largest
        evidence = (
            f"{counted(len(names), 'layer')} got almost no gradient {between(streak.first, streak.last)}: "
            f"{listed(names)}. The gradient's typical size is {number(size)} in {names[0]}, "
            f"against {number(most)} in {largest}."
        )
        advice = (
            "Use ReLU or GELU in place of sigmoid and tanh, add residual connections or normalisation, "
            "or start from larger weights."
        )
        if not self._ever_strong:
            advice = "Check the scale of the loss and of the first weights."
        self.conclude(streak.first, names, evidence, advice, {"size": size, "largest": most})


def _fades(sizes: Floats, faint: NDArray[np.bool_]) -> bool:
    """Whether they shrink layer by layer, as in a deep branch that does not come first."""
    falls = (sizes[1:] > 2 * sizes[:-1]) & (sizes[:-1] > 0)
    return bool(len(falls) > 3 and (faint[:-4] & falls[:-3] & falls[1:-2] & falls[2:-1] & falls[3:]).any())
