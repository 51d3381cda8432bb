"""Recognise reinforcement learning, whose loss follows the data that the model gathers and not its skill."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from otel_ml.diagnosis.names import BATCH_SIZE, DATA, FORWARD, TOKENS
from otel_ml.store.table import StepBlock

_EARLY = 20  # Train steps, within which an agent that gathers whole rollouts has begun.
_ROLLOUTS = 3  # A script may well draw samples before its training and after it, which makes two.
_MOST_ENVIRONMENTS = 32
_FIRST_STEPS = 32  # Whose batches' sizes are kept.
_SIZES_OF_BATCHES = 3  # A whole batch, and an epoch's last.


class Experience:
    def __init__(self) -> None:
        self.is_gathered = False  # The model takes turns at learning and at acting on single observations.
        self._actions = self._turns = 0
        self._first = self._latest = -1  # How many other steps came before the first action, and the latest.
        self._sizes: list[float] = []
        self._loaded = False

    @property
    def may_be_episodes(self) -> bool:
        """No loader feeds the steps, and they are no batches of one size either."""
        sizes = set(self._sizes)
        return not self._loaded and (sizes <= {1} or len(sizes) > _SIZES_OF_BATCHES)

    def add_training(self, block: StepBlock) -> None:
        self._loaded |= DATA in block.phases
        if len(self._sizes) < _FIRST_STEPS and BATCH_SIZE in block.scalars:
            self._sizes += block.scalars[BATCH_SIZE][1][: _FIRST_STEPS - len(self._sizes)].tolist()

    def add_inference(self, block: StepBlock) -> None:
        is_scored = not block.scalars.keys() <= {BATCH_SIZE, TOKENS}
        if self.is_gathered or self._loaded or is_scored or DATA in block.phases:
            return
        trained = (block.global_steps - block.steps)[self._are_actions(block)]
        if not len(trained):
            return
        self._first = int(trained[0]) if self._first < 0 else self._first
        actions = self._actions + np.arange(1, len(trained) + 1)
        turns = self._turns + np.cumsum(np.diff(trained, prepend=self._latest) != 0)
        self._actions, self._turns, self._latest = int(actions[-1]), int(turns[-1]), int(trained[-1])
        in_rollouts = (self._first < _EARLY) & (turns >= _ROLLOUTS) & (4 * actions >= trained)
        between_updates = (turns >= 10) & (8 * turns >= trained)
        self.is_gathered = bool((in_rollouts | between_updates).any())

    def _are_actions(self, block: StepBlock) -> NDArray[np.bool_]:
        if BATCH_SIZE not in block.scalars:  # A model was given one observation, with no axis for the batch.
            return np.full(len(block.steps), FORWARD in block.phases)
        # A test set that is scored after every update is a batch like the training set.
        few = min(_MOST_ENVIRONMENTS, (max(self._sizes, default=np.inf) - 1) / 4)
        steps, sizes = block.scalars[BATCH_SIZE]
        return ~np.isin(block.steps, steps[sizes > max(few, 1)])
