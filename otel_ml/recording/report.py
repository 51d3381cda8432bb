"""The few lines that are printed when a run ends."""

from __future__ import annotations

import os
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from otel_ml import _text
from otel_ml._faults import printable
from otel_ml.diagnosis.causes import title
from otel_ml.diagnosis.finding import Finding
from otel_ml.diagnosis.names import DATA, OTHER
from otel_ml.diagnosis.rules.loss_not_decreasing import LossNotDecreasing
from otel_ml.recording.components import table
from otel_ml.store.components import ComponentStats
from otel_ml.store.incidents import describe_dropped
from otel_ml.store.table import StepBlock
from otel_ml.telemetry.step import LOSS, TRAIN, Step

_WIDTH = 80
_INDENT = " " * 9
_ENOUGH_STEPS = LossNotDecreasing.steps


class Outcome(NamedTuple):
    """How a run ended, and what became of its data."""

    error: str | None = None  # The type of the exception that ends the program.
    reached: Sequence[str] = ()
    unreached: Sequence[str] = ()
    dropped: Mapping[str, int] = {}
    incidents: Sequence[tuple[str, str]] = ()  # Stalls, and how it ended, each with its label.
    folder: str | None = None
    left_in: str | None = None  # The folder that holds what did not get to `folder`.
    components: Sequence[ComponentStats] = ()
    findings: Sequence[Finding] = ()  # Causes first.
    withdrawn: Sequence[str] = ()  # The rules whose findings were logged, and hold no longer.
    ranks: int = 1
    cost: float = 0.0  # Our own CPU seconds.


class Tally:
    """What the report needs to know of a run, in constant memory."""

    def __init__(self) -> None:
        self._steps: Counter[str] = Counter()
        self._time: Counter[str] = Counter()
        self._phases: dict[str, Counter[str]] = {}
        self._losses: list[float] = []  # The first and the latest in training.
        self._failure: str | None = None
        self._last = (-1, "")  # By its global number.

    def add_block(self, mode: str, block: StepBlock) -> None:
        self._steps[mode] += len(block.steps)
        self._time[mode] += int(block.durations.sum())
        phases = self._phases.setdefault(mode, Counter())
        phases.update({name: int(np.maximum(column, 0).sum()) for name, column in block.phases.items()})
        if len(block.steps):
            self._last = max(self._last, (int(block.global_steps[-1]), f"{mode} step {block.steps[-1]}"))
        if mode == TRAIN and LOSS in block.scalars:
            values = block.scalars[LOSS][1]
            self._losses = [self._losses[0] if self._losses else values[0], values[-1]]

    def inspect(self, step: Step) -> None:
        """Steps are inspected in order, and every troubled one is, until the first has been."""
        if step.error and self._failure is None:
            self._failure = f"{step.mode} step {step.number} failed with {step.error}"

    def lines(self, outcome: Outcome) -> list[str]:
        lines = _wrapped("otel-ml: ", self._verdict(outcome))
        for finding in outcome.findings[1:]:
            lines += _wrapped("  also   ", finding.headline)
        if rules := ", ".join(outcome.withdrawn):
            lines += _wrapped("  passed ", f"the earlier warning of {rules} no longer holds")
        if modes := sorted(+self._steps, key=lambda mode: (mode != TRAIN, mode)):
            lines += _listed("  steps  ", [self._steps_of(mode) for mode in modes])
            lines += _wrapped("  time   ", self._time_spent(modes[0]))
            lines += _wrapped("  cost   ", self._cost(outcome.cost))
        return lines + table.at_exit(outcome.components) + _whereabouts(outcome)

    def _verdict(self, outcome: Outcome) -> str:
        found = "".join(f"{title(each)}: {each.evidence} {each.advice}" for each in outcome.findings[:1])
        if outcome.error is not None:
            last = f"; the last step was {self._last[1]}" if self._last[1] else " before any step"
            return f"the run ended on {outcome.error}{last}. {found}"
        if found:
            return found
        if self._failure is not None:
            return f"{self._failure}. Its trace shows where in the step."
        if outcome.components and (not self._steps[TRAIN] or any(row.errors for row in outcome.components)):
            return table.verdict(outcome.components)
        if self._steps.total():
            return self._no_finding() + " `otel-ml check` compares the ranks." * (outcome.ranks > 1)
        return (
            "no step was recorded, so nothing was checked. "
            "Mark the loop with `for batch in otel_ml.steps(loader)`."
        )

    def _no_finding(self) -> str:
        """It claims no more than the rules could see."""
        steps = self._steps[TRAIN]
        if not steps:
            return "no failed step or other finding. Nothing was seen to train."
        if not self._losses:
            return (
                "no failed step or other finding, but no loss was recorded, so learning was not checked. "
                'Record it with `otel_ml.save_scalar("loss", value)`.'
            )
        first, last = map(_text.number, self._losses)
        course = f"the loss was {last}" if steps == 1 else f"the loss went from {first} to {last}"
        if not np.isfinite(self._losses).all():  # Its rule is off, or a loss scaler skipped that update.
            return f"no finding, but {course}."
        doubt = f" The run is too short to tell whether it learns, which takes {_ENOUGH_STEPS} steps."
        unproven = steps < _ENOUGH_STEPS and not self._losses[1] < self._losses[0] / 2
        return f"no NaN, failed step or other finding; {course}.{doubt * unproven}"

    def _steps_of(self, mode: str) -> str:
        count = self._steps[mode]
        return f"{count:,} {mode} ({_text.duration(self._time[mode] / count / 1e9)} each)"

    def _cost(self, seconds: float) -> str:
        """A share would mislead in a service, which is mostly idle, and where starting up is most of it."""
        said, total = f"otel-ml took {_text.duration(seconds)} of CPU", self._time.total() / 1e9
        if not self._steps[TRAIN] or total < 1:
            return said
        share = 100 * seconds / total
        return f"{said}, {share:.{1 if share < 10 else 0}f}% of step time"

    def _time_spent(self, mode: str) -> str:
        total, phases = max(self._time[mode], 1), self._phases[mode]
        shares = [f"{name} {_text.percent(spent / total)}" for name, spent in phases.most_common(6)]
        unseen = mode == TRAIN and len(phases) > 1 and DATA not in phases and phases[OTHER] >= 0.3 * total
        return f"{mode}: {', '.join(shares)}" + "; no loader was seen, so other includes loading" * unseen


def _whereabouts(outcome: Outcome) -> list[str]:
    lines = [line for label, text in outcome.incidents for line in _wrapped(f"  {label:7}", text)]
    if outcome.reached:
        lines += _wrapped("  sent   ", ", ".join(outcome.reached))
    if outcome.dropped:
        lines += _wrapped("  lost   ", "; ".join(describe_dropped(outcome.dropped)))
    if outcome.unreached:
        lines += _wrapped(
            _INDENT if outcome.dropped else "  lost   ", f"nothing reached {', '.join(outcome.unreached)}"
        )
    if outcome.folder is not None and outcome.left_in is not None:
        lines += _with_path("  unsent the upload did not finish to", outcome.folder)
        lines += _folder_lines("  kept   the rest in", outcome.left_in)
    elif outcome.folder is not None:
        lines += _folder_lines("  saved  in", outcome.folder, "check" if outcome.findings else "show")
    return lines


def _folder_lines(label: str, folder: str, verb: str = "show") -> list[str]:
    path = _shortest(folder)
    command = printable(f"  see    otel-ml {verb} {_text.shell_word(path)}")
    return [
        *_with_path(label, path),
        command if len(command) <= _WIDTH else f"  see    otel-ml {verb}, followed by that path",
    ]


def _with_path(label: str, path: str) -> list[str]:
    """A path is never broken, so that it can be pasted."""
    path = printable(path)
    if len(line := f"{label} {path}") <= _WIDTH:
        return [line]
    return [label, _INDENT[: max(_WIDTH - len(path), 0)] + path]


def _wrapped(label: str, text: str) -> list[str]:
    indent = " " * len(label)
    return textwrap.wrap(
        printable(text), _WIDTH, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )


def _listed(label: str, items: list[str]) -> list[str]:
    """An item is never broken."""
    lines = [label + items[0]]
    for item in items[1:]:
        if len(lines[-1]) + len(item) + 3 <= _WIDTH:
            lines[-1] += f", {item}"
        else:
            lines[-1:] = [f"{lines[-1]},", _INDENT + item]
    return lines


def _shortest(folder: str) -> str:
    try:
        inside = os.getcwd() + os.sep
    except OSError:
        return folder
    return folder.removeprefix(inside)
