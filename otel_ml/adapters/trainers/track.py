"""One mode's steps under a trainer.

A trainer logs and saves after the event that ends a step's work, so a step that is `done` may stay open
until the next batch is fetched. What comes while none is open is kept for the next.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import torch

from otel_ml.adapters.driving import Driver
from otel_ml.adapters.pytorch.batches import children, size_of_batch
from otel_ml.adapters.trainers.tensors import Tensors
from otel_ml.recording.passes import UNNAMED
from otel_ml.recording.run import MarkedStep, Run
from otel_ml.telemetry.stamps import CHECKPOINT, DATA, PAUSE, intervals, now
from otel_ml.telemetry.step import BATCH_SIZE, LOSS, TOKENS, Afterthought, Step


class Track:
    def __init__(self, run: Run, tensors: Tensors, mode: str) -> None:
        self.mode = mode
        self.step: MarkedStep | None = None
        self.done = False
        self._run, self._tensors = run, tensors
        self._driver = Driver(run, profiler="torch")
        self._own = False  # The open step is not the user's, or an outer trainer's.
        self._last: Step | None = None
        self._early: list[tuple[int, int, int]] = []  # Phases that came before their step.
        self._fetched = False
        self._counts: dict[str, int] = {}
        self._named_loss: object = None
        self._idle_until: int | None = now()  # Before the next step, if the loop has only now started.
        self._rests: list[tuple[int, int]] = []
        self._resting_since: int | None = None

    def resume_at(self, number: int) -> None:
        self._driver.resume_at(self.mode, number)

    def started_at(self, start: int) -> None:
        """The first step began earlier than we heard of it."""
        self._idle_until = start

    # A step

    def fetch_begins(self) -> int:
        self._go_on()
        at = now()
        if self._idle_until is not None and not self._fetched:
            self._idle_until = at
        self._fetched = True
        return at

    def begin(self) -> MarkedStep | None:
        """Returns a step that has just begun. None for a further micro-batch of the open one."""
        self._go_on()
        if self.step is not None:
            return None
        outer = self._run.current()
        step = self.step = self._driver.begin(self.mode)
        early, idle_until = self._early, self._idle_until
        self._own, self._early, self._idle_until = step is not outer, [], None
        if step is None or not self._own:
            return step
        for code, start, end in early:
            step.stamp(code, start, end)
            step.start = min(step.start, start)
        if idle_until is not None:
            step.start = min(step.start, idle_until)
            _leave_out(step, step.start, idle_until, but=(DATA, CHECKPOINT))
        return step

    def stamp(self, code: int, start: int, end: int) -> None:
        if self.step is not None:
            self.step.stamp(code, start, end)
        else:
            self._early.append((code, start, end))

    def count(self, batch: object, at_most: int | None = None) -> None:
        """The trainer knows which batches a step used. A loader's wait does not tell: it may run ahead."""
        ids = next((part for key, part in children(batch) if key == "input_ids"), None)
        tokens = ids.numel() if isinstance(ids, torch.Tensor) else None
        for name, count in ((BATCH_SIZE, size_of_batch(batch, at_most)), (TOKENS, tokens)):
            if count:
                self._counts[name] = self._counts.get(name, 0) + count

    def name_loss(self, loss: object) -> None:
        """The program calls this the batch's loss, so it stands over what loss modules returned."""
        if self.step is not None:
            self._named_loss = loss

    def suggest_loss(self, loss: object) -> None:
        """It may be some other number, so it counts only if none is named, and no loss module ran."""
        if self.step is not None and self._named_loss is None:
            self._tensors.add_loss(self.step, loss)

    def finish(self, *, stay: bool = False) -> None:
        """The step's work is done. It stays open if asked to, or if the next fetch will be seen."""
        self.done, fetched, self._fetched = self.step is not None, self._fetched, False
        if not (stay or fetched):
            self.end()

    def end(self, error: BaseException | None = None) -> None:
        """One whose work is not done is no step, unless it failed."""
        step, resting, counts, loss = (
            self.step,
            self._resting_since is not None,
            self._counts,
            self._named_loss,
        )
        if step is None:
            return
        self._wake()
        failure = error if isinstance(error, Exception) and not resting else None
        is_step, rests = self.done or failure is not None, self._rests
        self.step, self.done, self._counts, self._named_loss, self._rests = None, False, {}, None, []
        try:
            if self._own and not step.end:
                self._complete(step, counts, loss, rests)
        finally:
            self._driver.end(failure, counts=is_step)
        if is_step:
            self._last = step

    # Between steps

    def rest(self) -> None:
        """The loop stops for a while. Of what follows, only checkpoints are part of a step."""
        if self.step is not None and self._resting_since is None:
            self._resting_since = now()
        self._driver.pause()

    def make_way(self, *, stay: bool) -> None:
        """For an evaluation. A step that is not done, or must `stay` for a checkpoint, lasts through it."""
        if self.done and not stay:
            self.end()
        self.rest()
        if self.step is not None and self._own:
            self.step.exclusive = True

    def start_again(self) -> None:
        """An epoch begins, or an evaluation is over."""
        if self.step is not None and self._own:
            self.step.exclusive = False
        self._driver.pause()
        self._fetched = False
        if self.step is None or self.done:
            self._idle_until = now()

    def forget_waits(self) -> None:
        self._early = []
        self._run.settle_loop()

    def log(self, values: Mapping[str, Any]) -> None:
        """Under the open step, or else the last."""
        step: Step | None = self.step
        if step is None or step.end:
            step = Afterthought(now(), self._last) if self._last else self._run.recorder.afterthought()
        self._tensors.log(values, step)

    def close(self, error: BaseException | None = None) -> None:
        try:
            self.end(error)
        finally:
            self._driver.close()

    def _go_on(self) -> None:
        if self.done:
            self.end()
        self._wake()

    def _wake(self) -> None:
        if self._resting_since is not None:
            self._rests.append((self._resting_since, now()))
            self._resting_since = None

    def _complete(
        self, step: MarkedStep, counts: dict[str, int], loss: object, rests: list[tuple[int, int]]
    ) -> None:
        if step.loop is not None and (rests or loss is not None):
            step.loop.flush()  # So that all that PyTorch's adapter saw is in the step.
        for name, count in counts.items():
            step.observe(name, count)
        if step.late or any(name != UNNAMED for name, _ in step.criteria):
            self._tensors.save(step, LOSS, loss)
        else:
            self._tensors.add_loss(step, loss)
        for start, end in rests:
            _leave_out(step, start, end, but=(CHECKPOINT,))


def _leave_out(step: Step, start: int, end: int, but: Container[int]) -> None:
    for kept in intervals(step.stamps, start, end):
        if kept.code in but:
            if kept.start > start:
                step.stamp(PAUSE, start, kept.start)
            start = max(start, kept.end)
    if end > start:
        step.stamp(PAUSE, start, end)
