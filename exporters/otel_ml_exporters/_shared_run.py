"""One process's share of a run folder, which its span and metric exporters fill together."""

from __future__ import annotations

import os
import threading
from typing import Any, Literal

from otel_ml.store.folder import is_s3
from otel_ml.store.writer import RunWriter
from otel_ml_exporters import _launch
from otel_ml_exporters._filing import Filing

Signal = Literal["spans", "metrics"]

_DEFAULT_PARENT = "otel-ml-runs"


class _ExportersWriter(RunWriter):
    """`shared` returns one of these only if no recorder of this process had the folder first."""


class SharedRun:
    """The run ends when the last exporter that holds it lets go."""

    def __init__(self, chosen: str | None) -> None:
        self._chosen = chosen
        self._launch = _launch.identify()
        self.path = chosen or os.path.abspath(os.path.join(_DEFAULT_PARENT, self._launch.run_id))
        self._holders = 0
        self._begin_as(f"worker_{self._launch.rank}")

    @classmethod
    def hold(cls, out_dir: str | os.PathLike[str] | None) -> SharedRun:
        chosen = _launch.chosen_folder(out_dir)
        with _registry.lock:
            run = _registry.runs[chosen] = _registry.runs.get(chosen) or cls(chosen)
            run._holders += 1
            return run

    def start(self) -> None:
        """S3 needs a thread, and the first export may come at exit, when it is too late to start one."""
        if is_s3(self.path)[0]:
            with self._lock:
                self._open().start()

    def write(self, signal: Signal, line: str, data: Any) -> None:
        with self._lock:
            writer = self._open()
            writer.append_line(signal, line)
            # A recorder keeps the step table and the collections itself, and no step may count twice.
            if isinstance(writer, _ExportersWriter):
                (self._filing.spans if signal == "spans" else self._filing.metrics)(writer, data)

    def flush(self) -> None:
        if writer := self._writer:
            writer.flush()

    def release(self) -> None:
        with _registry.lock:
            self._holders -= 1
            if self._holders:
                return
            del _registry.runs[self._chosen]
        with self._lock:
            if self._writer:
                self._writer.close()

    def after_fork(self) -> None:
        self._begin_as(f"worker_{self._launch.rank}-{os.getpid()}")

    def _begin_as(self, worker: str) -> None:
        self._worker = worker
        self._lock = threading.RLock()
        self._writer: RunWriter | None = None
        self._filing = Filing()

    def _open(self) -> RunWriter:
        if self._writer is None:
            run_id, key, _, world_size = self._launch
            self._writer = _ExportersWriter.shared(
                self.path, run_id=run_id, launch=key, worker=self._worker, num_workers=world_size
            )
        return self._writer


class _Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.runs: dict[str | None, SharedRun] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()
        for run in self.runs.values():
            run.after_fork()


_registry = _Registry()
