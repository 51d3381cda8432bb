"""What the built-in rules have in common. They share a `Context`, and may take a finding back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from otel_ml.diagnosis.finding import Finding
from otel_ml.diagnosis.names import TRAIN

if TYPE_CHECKING:
    from otel_ml.diagnosis.context import Context
    from otel_ml.diagnosis.snapshot import Snapshot
    from otel_ml.store.components import ComponentStats
    from otel_ml.store.notes import Note
    from otel_ml.store.run import Run
    from otel_ml.store.table import StepBlock


class BuiltIn:
    """It has one finding at most. A class attribute that is a number is a threshold."""

    id: ClassVar[str]
    needs: ClassVar[str]  # What `check` says that it lacks, until the rule sets `has_data`.
    restarts: ClassVar[bool] = False  # A new instance takes over when the program trains another model.

    context: Context
    has_data = False
    finding: Finding | None = None

    def on_steps(self, block: StepBlock) -> None:
        """How many steps come at once is a matter of chance, and must not change what is found."""

    def on_tensors(self, tensors: Snapshot) -> None:
        """A summarised step, after its row."""

    def on_note(self, note: Note) -> None:
        """`store/notes.py` lists the kinds."""

    def on_components(self, rows: Sequence[ComponentStats]) -> None:
        """Their totals so far."""

    def review(self, final: bool) -> None:
        """After 10 train steps, 20, 40 and so on, at least every 2,000 or every minute, and at the end."""

    def compare(self, ranks: Mapping[str, Any], run: Run) -> None:
        """In a stored run, a further instance is given each rank's, and reports what no one rank can see."""

    def conclude(
        self,
        step: int,
        subjects: str | Iterable[str],
        evidence: str,
        advice: str,
        numbers: Mapping[str, float],
        *,
        mode: str = TRAIN,
        worker: str | None = None,
    ) -> None:
        """This replaces any earlier finding."""
        names = (subjects,) if isinstance(subjects, str) else tuple(subjects)
        figures = {name: float(value) for name, value in numbers.items()}
        worker = worker or self.context.worker
        self.finding = Finding(self.id, mode, int(step), worker, names[0], evidence, advice, figures, names)

    def withdraw(self) -> None:
        self.finding = None
