"""A user's rule: it reads one worker's steps, tensors and notes, and reports what it finds."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from otel_ml.collections import ModeKeys, as_mode
from otel_ml.diagnosis.finding import Finding

if TYPE_CHECKING:
    from otel_ml.diagnosis.given import Steps, Tensors
    from otel_ml.store.notes import Note

HOOKS = ("on_scalar", "on_steps", "on_tensors", "on_note", "review")
MAX_FINDINGS = 20  # Of one rule, on one worker.

_BETWEEN_WORDS = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


class Rule:
    """Subclass it, write any of the `on_` methods or `review`, and call `report`.

    Each worker gets an instance, which is made with no arguments. A class attribute that is a number is a
    threshold, which the setting `rules` can change. A mode is "train", "eval" or "predict".
    """

    id: ClassVar[str]  # By default the class's name, in snake case.

    # These have long names, so that a subclass's own attributes cannot clash with them.
    _reporting_worker = "worker_0"
    _reporting_mode = "train"  # Of what the rule is being given.
    _reported: Mapping[str, Finding] = {}  # By subject. It is replaced, never changed.

    def __init_subclass__(cls) -> None:
        if "id" not in vars(cls):
            cls.id = _BETWEEN_WORDS.sub("_", cls.__name__.replace("NaN", "Nan")).lower()

    def on_scalar(self, name: str, value: float, step: int, mode: str) -> None:
        """Each value of each scalar: `loss`, `learning_rate`, `grad_norm`, and those that you save."""

    def on_steps(self, block: Steps) -> None:
        """The same as arrays, with the steps' times. How many steps come at once is a matter of chance."""

    def on_tensors(self, tensors: Tensors) -> None:
        """A summarised step, with its `mode` and `step`. It maps each tensor's name to its statistics."""

    def on_note(self, note: Note) -> None:
        """What else was noted, such as activations and memory, as `run.notes()` gives it."""

    def review(self, final: bool) -> None:
        """After 10 train steps, 20, 40 and so on, at least every 2,000 or every minute, and at the end."""

    def report(
        self,
        step: int,
        subject: str,
        evidence: str,
        advice: str = "",
        mode: ModeKeys | str | None = None,
        **numbers: float,
    ) -> None:
        """Make a finding. The first on each subject stands.

        `mode` is by default that of what the rule was just given, and "train" in `review`.
        """
        if isinstance(step, str):
            raise TypeError(f"report() takes a step's number first, then the subject, not {step!r:.80}")
        if str(subject) in self._reported or len(self._reported) >= MAX_FINDINGS:
            return
        finding = Finding(
            self.id,
            self._reporting_mode if mode is None else as_mode(mode).name.lower(),
            int(step or 0),  # A note may be about no step.
            self._reporting_worker,
            str(subject),
            str(evidence),
            str(advice),
            {name: _number(name, value) for name, value in numbers.items()},
        )
        self._reported = {**self._reported, finding.subject: finding}


def _number(name: str, value: float) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"report() takes only numbers as further keywords, and {name} is {value!r:.80}")
    return float(value)
