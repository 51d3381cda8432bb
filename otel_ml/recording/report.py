"""The few lines that are printed when a run ends."""

from __future__ import annotations

import os
import shlex
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from otel_ml import _text
from otel_ml._faults import printable
from otel_ml.diagnosis.finding import Finding
from otel_ml.recording.components import table
from otel_ml.store.components import ComponentStats
from otel_ml.store.incidents import describe_dropped
from otel_ml.store.table import StepBlock
from otel_ml.telemetry.step import LOSS, TRAIN, Step

_WIDTH = 80
_INDENT = " " * 9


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
        modes = [mode for mode, steps in self._steps.items() if steps]
        if modes:
            each = {mode: _text.duration(self._time[mode] / self._steps[mode] / 1e9) for mode in modes}
            lines += _wrapped(
                "  steps  ", ", ".join(f"{self._steps[m]:,} {m} ({each[m]} each)" for m in modes)
            )
            lines += _wrapped("  time   ", self._time_spent(TRAIN if TRAIN in modes else modes[0]))
            lines += _wrapped("  cost   ", self._cost(outcome.cost))
        return lines + table.at_exit(outcome.components) + _whereabouts(outcome)

    def _verdict(self, outcome: Outcome) -> str:
        found = "".join(f"{each.rule}: {each.evidence} {each.advice}" for each in outcome.findings[:1])
        if outcome.error is not None:
            last = f"; the last step was {self._last[1]}" if self._last[1] else " before any step"
            return f"the run ended on {outcome.error}{last}. {found}"
        if found:
            return found
        if self._failure is not None:
            return f"{self._failure}. Its trace shows the phase."
        if outcome.components and not any(self._steps.values()):
            return table.verdict(outcome.components)
        return self._all_well() + " `otel-ml check` compares the ranks." * (outcome.ranks > 1)

    def _all_well(self) -> str:
        if self._losses:
            first, last = map(_text.number, self._losses)
            return f"no NaN, failed step or other finding; the loss went from {first} to {last}."
        return "no NaN, failed step or other finding."

    def _cost(self, seconds: float) -> str:
        share = 100 * seconds / max(self._time.total() / 1e9, 1e-9)
        return (
            f"otel-ml took {_text.duration(seconds)} of CPU, {share:.{1 if share < 10 else 0}f}% of step time"
        )

    def _time_spent(self, mode: str) -> str:
        total = max(self._time[mode], 1)
        shares = [
            f"{name} {_text.percent(spent / total)}" for name, spent in self._phases[mode].most_common(6)
        ]
        return f"{mode}: {', '.join(shares)}"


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
    command = printable(f"  see    otel-ml {verb} {shlex.quote(path)}")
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


def _shortest(folder: str) -> str:
    try:
        inside = os.getcwd() + os.sep
    except OSError:
        return folder
    return folder.removeprefix(inside)
