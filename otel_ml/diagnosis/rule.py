"""What a rule is: a reader of one worker's steps, tensors and notes, that may report what it finds."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from otel_ml.diagnosis.finding import Finding

if TYPE_CHECKING:
    from otel_ml.diagnosis.context import Context
    from otel_ml.diagnosis.snapshot import Snapshot
    from otel_ml.store.components import ComponentStats
    from otel_ml.store.notes import Note
    from otel_ml.store.run import Run
    from otel_ml.store.table import StepBlock

TRAIN, EVAL = "train", "eval"
MAX_FINDINGS = 20  # Of one rule, on one worker.


class Rule:
    """Subclass it, write any of the `on_` methods, and call `report`. Each worker gets an instance.

    A class attribute that is a number is a threshold, which the setting `rules` can change.
    """

    id: ClassVar[str]  # By default the class's name, in snake case.
    needs: ClassVar[str] = ""  # If it is given, the rule lacks data until it sets `has_data`.
    context: Context

    has_data = False
    _findings: Mapping[str, Finding] = {}  # By subject. It is replaced, never changed.

    def __init_subclass__(cls) -> None:
        if "id" not in vars(cls):
            cls.id = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    @classmethod
    def thresholds(cls) -> dict[str, float]:
        named = {name: getattr(cls, name) for name in dir(cls) if not name.startswith("_")}
        return {name: value for name, value in named.items() if type(value) in (int, float)}

    def on_scalar(self, name: str, value: float, step: int, mode: str) -> None:
        """Each value of each scalar: `loss`, `learning_rate`, `grad_norm`, and those that you save."""

    def on_steps(self, block: StepBlock) -> None:
        """The same as arrays, with the steps' times. How many steps come at once is a matter of chance."""

    def on_tensors(self, tensors: Snapshot) -> None:
        """A summarised step."""

    def on_note(self, note: Note) -> None:
        """What else an adapter has seen: `otel_ml.store.notes` lists the kinds."""

    def review(self, final: bool) -> None:
        """After 10 train steps, 20, 40 and so on, at least every 2,000 or every minute, and at the end."""

    def report(
        self, step: int, subject: str, evidence: str, advice: str = "", mode: str = TRAIN, **numbers: float
    ) -> None:
        """The first report on a subject stands."""
        if str(subject) not in self._findings and len(self._findings) < MAX_FINDINGS:
            finding = self._finding(step, subject, evidence, advice, mode, numbers)
            self._findings = {**self._findings, finding.subject: finding}

    def _finding(
        self, step: int, subject: str, evidence: str, advice: str, mode: str, numbers: Mapping[str, float]
    ) -> Finding:
        figures = {name: float(value) for name, value in numbers.items()}
        text = str(subject), str(evidence), str(advice)
        return Finding(self.id, str(mode), int(step), self.context.worker, *text, figures)


class BuiltIn(Rule):
    """It has one finding at most, which it may put better or take back as the run goes on."""

    restarts: ClassVar[bool] = False  # A new instance takes over when the program trains another model.

    @property
    def finding(self) -> Finding | None:
        return self._findings.get("")

    def conclude(
        self,
        step: int,
        subjects: str | Iterable[str],
        evidence: str,
        advice: str,
        numbers: Mapping[str, float],
        **fields: Any,
    ) -> None:
        names = (subjects,) if isinstance(subjects, str) else tuple(subjects)
        found = self._finding(step, names[0], evidence, advice, TRAIN, numbers)
        self._findings = {"": Finding(**{**vars(found), "subjects": names, **fields})}

    def withdraw(self) -> None:
        self._findings = {}

    def on_components(self, rows: Sequence[ComponentStats]) -> None:
        """Their totals so far."""

    def compare(self, ranks: Mapping[str, Any], run: Run) -> None:
        """In a stored run, a further instance is given each rank's, and reports what no one rank can see."""
