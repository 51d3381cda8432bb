"""What ends a job that asked to be stopped."""

from __future__ import annotations

from otel_ml._faults import printable
from otel_ml.diagnosis.finding import Finding


class RunStopped(SystemExit):
    """A rule named in `stop_on` has a finding. Uncaught, the program exits with status 1.

    It is no `Exception`, so that a loop which skips failed batches does not skip this.
    """

    def __init__(self, finding: Finding) -> None:
        super().__init__(printable(f"otel-ml: stopped on {finding.headline}"))
        self.finding = finding

    def __reduce__(self) -> tuple[type[RunStopped], tuple[Finding]]:
        return RunStopped, (self.finding,)
