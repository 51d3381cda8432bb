"""All that differs between two runs."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from otel_ml.cli import hyperparameters
from otel_ml.cli.comparing import timing, values
from otel_ml.cli.comparing.timing import Change, Steps
from otel_ml.cli.comparing.values import Agreement
from otel_ml.cli.contents import Contents, natural_order


class Comparison(NamedTuple):
    runs: tuple[Contents, Contents]
    hyperparameters: dict[str, dict[str, Any]]  # Those that differ, under "a" and "b" where a run has them.
    steps: list[Steps]
    components: list[Change]
    losses: Agreement
    tensors: Agreement

    @property
    def timed(self) -> list[Change]:
        """The whole steps and the components that could be judged."""
        changes = (*(each.step for each in self.steps), *self.components)
        return [change for change in changes if change.added is not None]

    @property
    def differs(self) -> bool:
        parted = self.losses.parting or self.tensors.parting
        return bool(self.hyperparameters or parted or self.slower_than(0))

    def slower_than(self, share: float) -> list[Change]:
        return [change for change in self.timed if change.share > share]


def compare(
    first: Contents, second: Contents, tolerance: float, progress: Callable[[float], None]
) -> Comparison:
    return Comparison(
        (first, second),
        _hyperparameters(first, second),
        [*timing.of_steps(first, second)],
        [*timing.of_components(first, second)],
        values.of_losses(first, second, tolerance),
        values.of_tensors(first, second, tolerance, progress),
    )


def _hyperparameters(first: Contents, second: Contents) -> dict[str, dict[str, Any]]:
    before, after = (hyperparameters.flattened(each.run.hyperparameters) for each in (first, second))
    return {
        name: {side: own[name] for side, own in (("a", before), ("b", after)) if name in own}
        for name in sorted({*before, *after}, key=natural_order)
        if not (name in before and name in after and _equal(before[name], after[name]))
    }


def _equal(one: Any, other: Any) -> bool:
    """As JSON too, where NaN is equal to itself."""
    return bool(one == other) or json.dumps(one) == json.dumps(other)
