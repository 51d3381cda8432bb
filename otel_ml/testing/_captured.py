"""What a test reads."""

from __future__ import annotations

import copy
from typing import Any

from otel_ml.collections import ModeKeys, as_mode
from otel_ml.recording.api import mode_name
from otel_ml.recording.run import Run
from otel_ml.store.table import StepBlock
from otel_ml.tensors import Summary
from otel_ml.testing import _plain
from otel_ml.testing._clock import Clock
from otel_ml.testing._memory import Memory


class Captured:
    """What `capture` gives. Read it after the block, or inside it between two steps.

    Times are in seconds, by the clock that `advance` moves, which starts at 0.
    """

    def __init__(self, run: Run, memory: Memory, clock: Clock) -> None:
        self._run, self._memory, self._clock = run, memory, clock

    def advance(self, seconds: float) -> None:
        """Let time pass, rounded to 10 µs. Nothing else does, and the `time` module is not affected."""
        self._clock.advance(seconds)

    def spans(self, name: str | None = None) -> list[dict[str, Any]]:
        """All spans, or those of one name, in the order in which they began. Ids count from 1.

        Each has `name`, `trace_id`, `span_id`, `parent_id`, `start`, `end` and `attributes`; and `error`,
        `events` and `links` only if it has any.
        """
        found = _plain.spans(self._so_far().traces.spans, self._clock)
        return [span for span in found if name in (None, span["name"])]

    def points(self, name: str | None = None) -> list[dict[str, Any]]:
        """All metric points, or one metric's: those of steps by `time`, then each total as it stands.

        Each has `name` and `attributes`, and `value` or else `count`, `sum`, `min` and `max`. A histogram
        lists the buckets that are not empty: `buckets` by their upper bounds, or with `scale` and
        `zero_count`, `positive` and `negative` by their indexes.
        """
        metrics = self._so_far().metrics
        found = _plain.points(metrics.of_steps, metrics.totals.values(), self._clock)
        return [point for point in found if name in (None, point["name"])]

    def steps(self, mode: ModeKeys | str = "train") -> list[dict[str, Any]]:
        """Each has `step`, `start`, `duration` and `phases`; and `failed` or `skipped` only if it was."""
        return [step for block in self._blocks(mode) for step in _plain.steps(block, self._clock)]

    def scalars(self, mode: ModeKeys | str = "train") -> dict[str, dict[int, float]]:
        """By name and step."""
        found: dict[str, dict[int, float]] = {}
        for block in self._blocks(mode):
            for name, (steps, values) in block.scalars.items():
                found.setdefault(name, {}).update(zip(steps.tolist(), values.tolist(), strict=True))
        return dict(sorted(found.items()))

    def tensors(self, mode: ModeKeys | str = "train") -> dict[str, dict[int, Summary]]:
        """By name and step. Unless `save_interval` is given, the steps are 0, 2, 10 and every 100th."""
        found: dict[str, dict[int, Summary]] = {}
        wanted = mode_name(mode)
        for (own_mode, name, step), summary in sorted(self._so_far().summaries.items()):
            if own_mode == wanted:
                found.setdefault(name, {})[step] = summary
        return found

    def findings(self) -> list[dict[str, Any]]:
        """As `otel-ml check --json` lists them. Some rules speak only once the block has ended."""
        self._so_far()
        return [finding.as_json() for finding in self._run.recorder.pipeline.diagnosing.findings]

    def hyperparameters(self) -> dict[str, Any]:
        """Those that were given, and those that adapters found."""
        return copy.deepcopy(self._run.recorder.hyperparameters)

    def _blocks(self, mode: ModeKeys | str) -> list[StepBlock]:
        wanted = as_mode(mode)
        return [block for block in self._so_far().blocks if block.mode == wanted]

    def _so_far(self) -> Memory:
        run = self._run
        if not run.closed:
            run.settle_loop()
            with run.recorder.lock:
                run.recorder.flush()
                run.recorder.pipeline.destinations.send(lambda meters: None, everything=True)
        return self._memory
