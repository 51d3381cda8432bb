"""What a worker process notes down of a call, to be counted in the process that asked for the work."""

from __future__ import annotations

from otel_ml.recording.components import Block, Call, Component, record
from otel_ml.telemetry.stamps import now


class Entry:
    """A call in a worker process, and the block that times it. The clock is the whole machine's."""

    def __init__(self, name: str, mode: str | None, size: int | None, estimator: object) -> None:
        self.name, self.mode, self.size = name, mode, size
        self.start = self.end = 0
        self.error: str | None = None
        self.inside: list[Entry] = []
        # The program's own components count in the worker. In this uncounted call they get its pipeline
        # and mode, and a stage's marked class does not count a second time.
        self._block = (
            None if estimator is None else Block(Component(name, histogram=None), mode, size, estimator)
        )

    def __enter__(self) -> None:
        if self._block is not None:
            self._block.__enter__()
        self.start = now()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end = now()
        self.error = type(error).__name__ if isinstance(error, Exception) else None
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(kind, error, traceback)


def count(log: list[Entry], outer: Call | None) -> None:
    for entry in log:
        component = Component(entry.name, mode=entry.mode)
        call = record(component, entry.start, entry.end, outer=outer, error=entry.error, size=entry.size)
        if call is not None:
            count(entry.inside, call)
