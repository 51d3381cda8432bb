"""Where nothing is patched, a phase is the time between two of a callback's events."""

from __future__ import annotations

from collections.abc import Container, Mapping

from otel_ml.telemetry.stamps import now

ANY = ""


class Gaps:
    def __init__(self, phases: Mapping[tuple[str, str], int], measured: Container[int]) -> None:
        """`phases` are by the events before and after. Those that are `measured` otherwise are left out."""
        self._phases = {events: code for events, code in phases.items() if code not in measured}
        self._event, self._since = ANY, now()

    def until(self, event: str) -> tuple[int, int, int] | None:
        """The phase that `event` ends, if any, with its start and end."""
        if not self._phases:
            return None
        before, start, phases = self._event, self._since, self._phases
        self._event, self._since = event, now()
        code = phases.get((before, event)) or phases.get((before, ANY)) or phases.get((ANY, event))
        return (code, start, self._since) if code else None
