"""What `otel_ml.testing` gives a run in place of a folder and backends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from otel_ml.recording.measuring import Due
    from otel_ml.store.table import StepBlock
    from otel_ml.telemetry.sending.channels import Channel
    from otel_ml.telemetry.step import Step


class Sandbox(Protocol):
    """A run that has one starts no thread, measures nothing of the machine, and has no time budget."""

    @property
    def channels(self) -> Sequence[Channel]:
        """The only places that spans and points go to."""

    def take_steps(self, block: StepBlock) -> None:
        """Before anything else reads the block, so that its times can still be corrected."""

    def take_tensors(self, step: Step, due: Due) -> None: ...
