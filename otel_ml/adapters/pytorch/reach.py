"""Which earlier passes a loss reaches. The rest have a graph only because `no_grad` was left out."""

from __future__ import annotations

from collections import deque

import torch

from otel_ml.adapters.pytorch import graphs
from otel_ml.recording.passes import Pass

_NODES_TO_A_LOSS, _NODES_IN_ALL = 16, 1000  # Past these, a pass is taken to be reached.


class Reach:
    def __init__(self) -> None:
        self._sizes_reached: deque[int] = deque(maxlen=16)  # Passes of these sizes are not doubted again.

    def mark_unused(self, held: list[Pass], work: Pass | None, losses: list[torch.Tensor]) -> None:
        """`losses` are about to be back-propagated, at the end of `work`."""
        if tagged := [each for each in held if each.tag is not None]:
            self._by_their_losses(tagged, losses)
        oldest = held[0]
        # The whole graph costs too much to walk in every step. The sign is a batch of its own, or of
        # another size.
        is_odd = work is not None and (oldest.fetches > 0 or work.samples not in (0, oldest.samples))
        if is_odd and oldest.graph_ends is not None and oldest.samples not in self._sizes_reached:
            self._by_their_graphs(held, losses)

    def _by_their_losses(self, tagged: list[Pass], losses: list[torch.Tensor]) -> None:
        found, complete = graphs.nearest(losses, graphs.SCORED, _NODES_TO_A_LOSS * (len(tagged) + 1))
        reached = {tag for _, tag in found}
        for each in tagged:
            each.unused = complete and each.tag not in reached

    def _by_their_graphs(self, held: list[Pass], losses: list[torch.Tensor]) -> None:
        start = graphs.first_number(losses, _NODES_IN_ALL)
        for each in held:
            each.unused |= each.graph_ends is not None and each.graph_ends <= start
        if not held[0].unused:
            self._sizes_reached.append(held[0].samples)
