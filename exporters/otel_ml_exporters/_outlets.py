"""Where an exporter's data goes: to a writer that its caller owns, or to a folder of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from otel_ml._faults import contain, warn_once
from otel_ml.store.writer import RunWriter
from otel_ml_exporters._shared_run import SharedRun, Signal


class BorrowedWriter:
    """The recorder keeps the step table itself, so only lines are written. OSError gets through."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer

    def write(self, signal: Signal, encode: Callable[[Any], str], data: Any) -> bool:
        self._writer.append_line(signal, encode(data))
        return True

    def flush(self) -> bool:
        return True

    def close(self) -> None:
        """The writer is the caller's to close."""


class OwnFolder:
    """Never raises: what goes wrong is said once, and the answer is False."""

    def __init__(self, out_dir: str | os.PathLike[str] | None) -> None:
        self._run: SharedRun | None = None
        try:
            self._run = SharedRun(out_dir)
        except (OSError, TypeError, ValueError) as error:
            warn_once("exporter folder", f"the exporter will write nothing: {error}")
        self._attempt(SharedRun.start)

    def write(self, signal: Signal, encode: Callable[[Any], str], data: Any) -> bool:
        return self._attempt(lambda run: run.write(signal, encode, data))

    def flush(self) -> bool:
        return self._attempt(SharedRun.flush)

    def close(self) -> None:
        self._attempt(self._release)

    def _release(self, run: SharedRun) -> None:
        self._run = None
        run.release()

    def _attempt(self, action: Callable[[SharedRun], None]) -> bool:
        run = self._run
        if run is None:
            return False
        try:
            action(run)
        except (OSError, ImportError) as error:
            warn_once(("exporter", run.path), f"cannot write to {run.path}: {error}")
        except Exception as error:
            contain(error, "exporting to the run folder")
        else:
            return True
        return False
